"""A computer made of files, laid out as the kernel, the drivers and pip lay them out."""

import dataclasses
import json
import os
import shutil
import stat

import pytest

from hf_anydevice.diagnose import doctor
from hf_anydevice.diagnose.doctor.checks import Evidence
from hf_anydevice.diagnose.doctor.machine import Machine
from hf_anydevice.diagnose.doctor.packages import torch_build
from hf_anydevice.diagnose.doctor.trial import Trial

SITE = "/opt/venv/lib/python3.12/site-packages"
NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
NODE_PROPERTIES = """\
cpu_cores_count {cores}
simd_count {simds}
mem_banks_count 1
caches_count 0
io_links_count 1
cpu_core_id_base 0
simd_id_base 2147487744
max_waves_per_simd 16
lds_size_in_kb 64
wave_front_size 32
array_count 12
simd_per_cu 2
gfx_target_version {version}
vendor_id {vendor}
device_id 29772
location_id 768
domain 0
drm_render_minor {minor}
hive_id 0
num_sdma_engines 2
local_mem_size 0
unique_id {unique}
max_engine_clk_ccompute 4700
"""
TORCH_VERSION = """\
from typing import Optional

__all__ = ['__version__', 'debug', 'cuda', 'git_version', 'hip', 'rocm', 'xpu']
__version__ = {version!r}
debug = False
cuda: Optional[str] = {cuda!r}
git_version = '0000000000000000000000000000000000000000'
hip: Optional[str] = {hip!r}
xpu: Optional[str] = None
"""


class MachineOfAGuest(Machine):
    """Seen by a user who owns no device file and is in none of their groups. Root may open anything."""

    def can_use(self, device_file):
        return bool(self.path(device_file).stat().st_mode & stat.S_IWOTH)


class Computer:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.set = monkeypatch.setenv
        self.machine = MachineOfAGuest("Linux", "x86_64", root=root, search_path=[str(root / SITE[1:])])
        self.write("/etc/os-release", 'PRETTY_NAME="Ubuntu 24.04.2 LTS"\nNAME="Ubuntu"\n')
        self.write("/etc/group", f"daemon:x:60001:\nvideo:x:60044:\nrender:x:{os.getegid()}:ollama\n")
        self.install("transformers", "5.27.1")
        self.install("accelerate", "1.16.0")

    def write(self, name, text="", mode=0o666):
        path = self.machine.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)

    def remove(self, *names):
        for name in names:
            self.machine.path(name).unlink()

    def become_mac(self, macos="15.3.1", processor="arm64", rosetta=False):
        self.remove("/etc/os-release")
        changes = {"system": "Darwin", "processor": processor, "macos": macos, "is_under_rosetta": rosetta}
        self.machine = dataclasses.replace(self.machine, **changes)

    def install(self, package, version):
        self.write(f"{SITE}/{package}/__init__.py")
        metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        self.write(f"{SITE}/{package}-{version}.dist-info/METADATA", metadata)

    def uninstall(self, package):
        for folder in self.machine.find(f"{SITE}/{package}*"):
            shutil.rmtree(self.machine.path(folder))

    def install_torch(self, version, cuda=None, hip=None, code=""):
        self.write(f"{SITE}/torch/__init__.py", code)
        self.write(f"{SITE}/torch/version.py", TORCH_VERSION.format(version=version, cuda=cuda, hip=hip))

    def plug_in(self, vendor, kind="0x030000"):
        slot = f"/sys/bus/pci/devices/0000:{len(self.machine.find('/sys/bus/pci/devices/*')):02x}:00.0"
        self.write(f"{slot}/vendor", f"{vendor}\n")
        self.write(f"{slot}/class", f"{kind}\n")

    def add_amd_cards(self, *versions):
        self.write("/dev/kfd")
        self.write(f"{NODES}/0/gpu_id", "0\n")
        processor = NODE_PROPERTIES.format(cores=16, simds=0, version=0, vendor=0, minor=0, unique=0)
        self.write(f"{NODES}/0/properties", processor)
        for node, version in enumerate(versions, start=1):
            self.plug_in("0x1002")
            self.write(f"/dev/dri/renderD{127 + node}")
            self.write(f"{NODES}/{node}/gpu_id", f"{52000 + node}\n")
            fields = {"version": version, "vendor": 4098, "minor": 127 + node, "unique": 0xAB00 + node}
            self.write(f"{NODES}/{node}/properties", NODE_PROPERTIES.format(cores=0, simds=192, **fields))

    def add_vulkan_driver(self, name, api_version="1.4.305"):
        library = f"/usr/lib/x86_64-linux-gnu/libvulkan_{name}.so"
        manifest = {
            "ICD": {"api_version": api_version, "library_path": library},
            "file_format_version": "1.0.0",
        }
        self.write(library)
        self.write(f"/usr/share/vulkan/icd.d/{name}_icd.x86_64.json", json.dumps(manifest))

    def report(self, **trial):
        """The doctor's report, had the trial found these things. By default it finds only the CPU."""
        trial = Trial(**{"device": "cpu", "device_name": "cpu", "errors": {"float32": 0.0}, **trial})
        return doctor.report_on(Evidence(self.machine, torch_build(self.machine), trial))

    def complaints(self, **trial):
        """Level and check of all that is not well, in order."""
        return [f"{each.level} {each.check}" for each in self.report(**trial).findings if each.level != "ok"]

    def finding(self, check, **trial):
        (found,) = [each for each in self.report(**trial).findings if each.check == check]
        return found


@pytest.fixture
def computer(tmp_path, monkeypatch):
    prefixes = ("HF_ANYDEVICE", "HSA_", "PYTORCH_", "VK_", "OCL_", "NEUWARE", "GPU_", "LD_LIB", "KUBERNETES")
    for name in list(os.environ):
        if name.startswith(prefixes) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    return Computer(tmp_path, monkeypatch)
