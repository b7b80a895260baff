"""Which devices to test, and the environment that puts a process on one of them."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

import msgspec

from ..errors import ConformanceError
from ..results import Device, Environment, Kind, Mode

_PACKAGES = (
    "hf-anydevice",
    "torch",
    "transformers",
    "accelerate",
    "diffusers",
    "flash-attn",
    "kernels",
    "peft",
    "pytorch-ocl",
    "sentence-transformers",
    "torch-mlu",
    "torchvulkan",
    "trl",
)
# Left in place, these would change what "stock" and "patched" mean, or how pytest runs.
_NOT_INHERITED = (
    "HF_ANYDEVICE",
    "PYTEST_",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "ACCELERATE_",
    "TRANSFORMERS_TEST_",
    "RUN_SLOW",
)
_VISIBLE_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CN_VISIBLE_DEVICES",
    "MLU_VISIBLE_DEVICES",
)
_PROBE_SECONDS = 1200  # the first use of a simulated device compiles it


def find(profiles: Sequence[str]) -> list[Device]:
    """The simulated devices named, or else the one that a script would get here."""
    cleaned = ["".join(profile.lower().split()) for profile in profiles]
    if "" in cleaned:
        raise ConformanceError("--simulate takes a profile, as in `--simulate mps`.")
    inherited = "".join(os.environ.get("HF_ANYDEVICE_SIMULATE", "").lower().split())
    chosen = "" if cleaned else os.environ.get("HF_ANYDEVICE_DEVICE", "")
    return [_probe(profile, chosen) for profile in dict.fromkeys(cleaned or [inherited])]


def variables(device: Device | None, mode: Mode, suite: str) -> dict[str, str]:
    """`device` is None for the CPU, whose process should see no other."""
    own = {
        "HF_ANYDEVICE": str(int(mode == "patched")),
        "PYTHONHASHSEED": "0",
        "ANYDEVICE_CONFORMANCE_DEVICE": device.torch_type if device else "cpu",
        "DIFFUSERS_TEST_DEVICE": device.torch_type if device else "cpu",
        "TRANSFORMERS_TEST_DEVICE": device.torch_type if device else "cpu",
        # Upstream's tests call `accelerate` by name, and this Python's environment may not be activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }
    if device is None:
        return _inherited() | own | dict.fromkeys(_VISIBLE_DEVICES, "")
    # A way round a faulty kernel rounds differently and costs more on purpose, which is no harm to report.
    may_have_faults = device.kind is Kind.HARDWARE or "faults=" in device.profile
    skipped = [skipped_fixes(), "kernel-errata" * (suite == "harmless" and may_have_faults)]
    if mode == "patched" and any(skipped):
        own["HF_ANYDEVICE_SKIP"] = ",".join(filter(None, skipped))
    if device.profile and device.backend == "rocm":
        own["USE_HUB_KERNELS"] = "0"  # transformers would fetch AMD's binaries, which only a real card runs
    if device.profile:
        own["HF_ANYDEVICE_KERNELS"] = "0"  # each would be compiled, only to prove slower than the CPU
    profile = device.profile
    # Some of its tests fill the card (they skip MPS), and a simulated card's memory is the host's.
    if profile and suite == "accelerate" and device.backend != "mps" and "memory=" not in profile:
        profile += ",memory=1GiB"
    return _inherited() | own | _choice(profile, device.chosen)


def skipped_fixes() -> str:
    return os.environ.get("HF_ANYDEVICE_SKIP", "").strip()


def environment() -> Environment:
    packages = {name: version for name in _PACKAGES if (version := installed_version(name))}
    system = f"{platform.system()} {platform.mac_ver()[0]} {platform.machine()}"
    return Environment(platform.python_version(), " ".join(system.split()), packages)


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}


def _choice(profile: str, chosen: str) -> dict[str, str]:
    choice = {"HF_ANYDEVICE_SIMULATE": profile, "HF_ANYDEVICE_DEVICE": chosen}
    return {name: value for name, value in choice.items() if value}


def _ask(profile: str, chosen: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", f"{__package__}.probe"],
        env=_inherited()
        | _choice(profile, chosen)
        | {"HF_ANYDEVICE": "0", "HF_ANYDEVICE_SKIP": skipped_fixes()},
        capture_output=True,
        errors="replace",
        timeout=_PROBE_SECONDS,
        check=False,
    )


def _probe(profile: str, chosen: str) -> Device:
    advice = "`hf-anydevice doctor` may say why."
    try:
        probe = _ask(profile, chosen)
    except subprocess.TimeoutExpired:
        raise ConformanceError(f"the device did not answer in {_PROBE_SECONDS} s. {advice}") from None
    if probe.returncode:
        _, is_ours, reason = probe.stderr.strip().rpartition("hf-anydevice: ")
        if is_ours and "Traceback" not in reason and probe.returncode in (1, 2):
            raise ConformanceError(reason)
        last_line = reason.rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise ConformanceError(f"the device could not be started ({last_line}). {advice}")
    device = msgspec.json.decode(probe.stdout.splitlines()[-1], type=Device | None)
    if device is None:
        raise ConformanceError(
            "torch finds no accelerator here. If there is one, `hf-anydevice doctor` says what is wrong. "
            "To test simulated devices instead, type:\n"
            "  hf-anydevice conformance run --simulate mps --simulate rocm --simulate mlu"
        )
    return device
