"""Checks a Mac: the kind of Python, the release of macOS, and the variables that limit GPU memory."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ...._installer import Conda, Installer, Pip, UvProject
from ..finding import Finding, problem, warning
from ..machine import Machine
from ..packages import TorchSource, install_torch, release_of
from . import Evidence

_HIGH, _LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"
_DEFAULT_RATIOS = {_HIGH: 1.7, _LOW: 1.4}
_LARGEST_RATIO = 2.0
_FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"
# By macOS, the last torch that reaches the GPU. pip installs later ones all the same.
_LAST_TORCH = {13: (2, 8), 14: (2, 14)}


def torch_for(machine: Machine) -> TorchSource | None:
    last = _last_torch(machine)
    return TorchSource("torch=={}.{}.*".format(*last)) if last else None


def _last_torch(machine: Machine) -> tuple[int, int] | None:
    macos = release_of(machine.macos)
    return _LAST_TORCH.get(macos[0]) if macos and machine.processor == "arm64" else None


def check(evidence: Evidence) -> Iterator[Finding]:
    is_mac = evidence.machine.system == "Darwin"
    if is_mac:
        yield from _platform(evidence)
    if is_mac or evidence.trial.backend == "mps":
        yield from _watermarks()
        yield from _fallback()


def _platform(evidence: Evidence) -> Iterator[Finding]:
    machine, torch, trial = evidence.machine, evidence.torch, evidence.trial
    macos = release_of(machine.macos)
    if machine.is_under_rosetta:
        yield problem(
            "rosetta",
            "This is an Intel Python, translated by Rosetta, and torch for Intel Macs ended at 2.2.2. "
            "Make an environment with a native Python, and install everything again in it.",
            *_native_environment(machine.installer),
        )
    elif machine.processor == "x86_64":
        yield warning(
            "intel-mac", "torch for Intel Macs ended at 2.2.2, which transformers 5 does not accept."
        )
    elif trial.device == "cpu" and not trial.backend:
        yield problem(
            "wheel",
            "This torch was built without MPS. PyPI's build has it.",
            *machine.installer.replace_torch(*(torch_for(machine) or TorchSource())),
        )

    if not macos:
        return
    last, going_back = _last_torch(machine), torch_for(machine)
    if macos < (13, 0) and not trial.reached_device:
        yield problem(
            "macos",
            f"torch no longer reaches the GPU on macOS {machine.macos}. Upgrade to macOS 15 or later.",
            "softwareupdate --list-full-installers",
        )
    elif torch is not None and last and going_back and torch.release > last:
        needed = 1 + max(older for older, release in _LAST_TORCH.items() if torch.release > release)
        yield problem(
            "macos",
            f"torch {torch.version} needs macOS {needed} to reach the GPU, and this is macOS "
            f"{machine.macos}. Upgrade macOS, or go back to torch {last[0]}.{last[1]}.",
            *install_torch(machine, going_back),
        )
    elif macos < (14, 0):
        yield warning("macos", f"On macOS {machine.macos} the GPU has no bfloat16. It came with macOS 14.")


def _native_environment(installer: Installer) -> list[str]:
    release = "{}.{}".format(*sys.version_info)
    from_uv, activate = f"--python cpython-{release}-macos-aarch64", "source .venv-arm64/bin/activate"
    if isinstance(installer, Conda):
        options = f"--name arm64 --platform osx-arm64 --channel conda-forge python={release} pip"
        return [f"{installer.name} create {options}", f"{installer.name} activate arm64"]
    if isinstance(installer, Pip):
        homebrew = "arch -arm64 /opt/homebrew/bin"
        return [f"{homebrew}/brew install python", f"{homebrew}/python3 -m venv .venv-arm64", activate]
    if isinstance(installer, UvProject):
        return [f"uv sync {from_uv}"]
    return [f"uv venv {from_uv} .venv-arm64", activate]


def _watermarks() -> Iterator[Finding]:
    ratios = {name: _ratio(os.environ.get(name, str(default))) for name, default in _DEFAULT_RATIOS.items()}
    high, low = ratios[_HIGH], ratios[_LOW]
    if high is None or low is None:
        for name in (name for name, ratio in ratios.items() if ratio is None):
            yield problem(
                "mps-memory", f"{name} takes a number from 0 to 2, not {os.environ[name]!r}.", f"unset {name}"
            )
    elif high == 0:
        yield warning(
            "mps-memory",
            f"{_HIGH}=0 lifts the memory limit, so a model that is too large can freeze the Mac.",
            f"unset {_HIGH}",
        )
    elif low > high:
        yield problem(
            "mps-memory",
            f"The low watermark ({low:g}) is above the high one ({high:g}), so the first allocation fails.",
            f"export {_LOW}={0.8 * high:g}",
        )


def _ratio(text: str) -> float | None:
    try:
        return float(text) if 0 <= float(text) <= _LARGEST_RATIO else None
    except ValueError:
        return None


def _fallback() -> Iterator[Finding]:
    if (value := os.environ.get(_FALLBACK, "0")) != "0":
        reading = "is on" if value == "1" else f"is {value!r}, which torch takes for on"
        yield warning(
            "mps-fallback",
            f"{_FALLBACK} {reading}. It is not needed: hf-anydevice runs missing operators on the CPU.",
            f"unset {_FALLBACK}",
        )
