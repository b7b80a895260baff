"""Makes the virtual environment of `make demo` or `make test`: `python tools/set_up.py demo|test FOLDER`."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "2.13.0"
TORCH_FOR_MACOS_13 = "2.8.0"
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
REQUIREMENTS = {"demo": ["line-n.txt"], "test": ["line-n.txt", "neighbours.txt", "test.txt", "lint.txt"]}
# The tests want the pinned torch, for mypy. The demo takes any that has a device or can simulate one.
DESCRIBE_TORCH = f"""
import importlib.util, pathlib, torch
has_plugin = any(map(importlib.util.find_spec, ["torch_mlu", "pytorch_ocl"]))
has_device = has_plugin or torch.backends.mps.is_available() or torch.cuda.is_available()
is_plain = not (has_plugin or torch.version.hip or torch.xpu._is_compiled())
is_pinned = torch.__version__.startswith("{TORCH}")
can_simulate = is_plain and torch.__version__ >= "{TORCH}" and not torch.backends.mps.is_built()
print("device" * has_device, "demo" * (has_device or can_simulate), "test" * (is_plain and is_pinned))
print(pathlib.Path(torch.__file__).parent.parent)
"""


def main(purpose: str, folder: Path) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - macOS ships 3.9
        sys.exit(f"Python {platform.python_version()} is too old. Name 3.10 or later with PYTHON=...")
    good_for, packages = installed_torch()
    if sys.platform == "darwin":
        require_what_torch_needs_of_a_mac()
    elif purpose == "test" or "device" not in good_for:
        require_what_the_simulator_needs()
    venv.create(folder, with_pip=True, clear=True, symlinks=True)
    python = str(folder / "bin" / "python")
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if purpose in good_for:
        print(f"Using the torch in {packages}", flush=True)
        # Named to sort last, so that this environment's own packages win.
        (site_packages(python) / "zz_installed_torch.pth").write_text(packages, encoding="utf-8")
    else:
        install_torch(pip)
    print("Installing hf-anydevice and the libraries", flush=True)
    files = [f"--requirement={ROOT / 'requirements' / name}" for name in REQUIREMENTS[purpose]]
    subprocess.run([*pip, *files, "--editable", f"{ROOT}[conformance,simulator]"], check=True)


def site_packages(python: str) -> Path:
    """Only the new Python knows: a Mac's own lays its folders out in another way."""
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", code], text=True).strip())


def macos() -> int:
    """0 on any other system."""
    return int(platform.mac_ver()[0].partition(".")[0] or 0)


def installed_torch() -> tuple[list[str], str]:
    """What this Python's own torch is good for, and where it is."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_ANYDEVICE")}
    command = [sys.executable, "-c", DESCRIBE_TORCH]
    asked = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if asked.returncode:
        return [], ""
    good_for, packages = asked.stdout.splitlines()[-2:]
    return good_for.split(), packages


def require_what_torch_needs_of_a_mac() -> None:
    if platform.machine() != "arm64":
        sys.exit("torch for Intel Macs ended at 2.2.2. On Apple silicon, name a native Python: PYTHON=...")
    if macos() < 13:
        sys.exit("torch reaches the GPU only on macOS 13 or later.")


def require_what_the_simulator_needs() -> None:
    if sys.platform != "linux":
        sys.exit("The simulator runs on Linux only. `make demo` tries this machine's own device.")
    if not shutil.which(compiler := os.environ.get("CXX", "c++").split()[0]):
        sys.exit(
            f"The simulator needs a C++ compiler, and there is no `{compiler}`. "
            "Debian and Ubuntu: `sudo apt install g++`. Fedora: `sudo dnf install gcc-c++`."
        )


def install_torch(pip: list[str]) -> None:
    release = TORCH_FOR_MACOS_13 if macos() == 13 else TORCH
    print(f"Installing torch {release}", flush=True)
    # PyPI's Linux wheel is the CUDA build, which serves too but is gigabytes larger.
    small = [[f"torch=={release}+cpu"], [f"torch=={release}+cpu", "--extra-index-url", CPU_WHEELS]]
    for wanted in small if sys.platform == "linux" else []:
        if subprocess.run([*pip, *wanted], capture_output=True, check=False).returncode == 0:
            return
    subprocess.run([*pip, f"torch=={release}"], check=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]))
    except subprocess.CalledProcessError:
        sys.exit("Set-up failed: pip's message is above.")
