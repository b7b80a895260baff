"""Simulated MPS, ROCm, MLU and OpenCL devices for torch on Linux, chosen with `HF_ANYDEVICE_SIMULATE`.

They prove logic, never a kernel's numerics or speed. Nothing here is public API.
"""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path

from . import no_distributed, releases, stubs
from .errors import SimulatorError
from .settings import Settings, parse

__all__ = ["SimulatorError", "check", "install", "parse", "prepare"]

# The C++ is written for two forms of torch's device interfaces. The releases between them have neither.
_UNSERVED = ((2, 5), (2, 12))

# Set once this process has its device.
active: Settings | None = None


def prepare(text: str) -> None:
    """What must precede `import torch`: libraries look for a plug-in before they import either."""
    settings = parse(text)
    stubs.reveal(settings.profile)
    if not settings.distributed:
        no_distributed.prepare()


def check(text: str) -> Settings:
    """Refuse what cannot be simulated here, as far as can be told without torch."""
    settings = parse(text)
    if sys.platform != "linux":
        raise SimulatorError("the simulator runs on Linux only. Use this machine's own device instead.")
    packages = {"filelock": "filelock", "platformdirs": "platformdirs", "yaml": "pyyaml"}
    if missing := tuple(name for module, name in packages.items() if not importlib.util.find_spec(module)):
        raise SimulatorError("the simulator needs the extra hf-anydevice[simulator].", needs=missing)
    stubs.refuse_real_plug_in(settings.profile)
    return settings


def install(text: str) -> None:
    """Give this process its device. It must be the last step of `import torch`."""
    global active
    import torch

    settings = check(text)
    _check_torch()
    if not settings.distributed:
        no_distributed.finish()
    if torch.backends.cuda.is_built():
        importlib.import_module(f"{__name__}.cuda_build").hide_cuda()
    active = settings
    torch.version.git_version += f"+simulated.{_build_name(settings)}"
    profile = importlib.import_module(f"{__name__}.profiles.{settings.profile}")
    if settings.has_faults:
        from . import faults

        chosen = faults.choose(settings)
        # A profile must know them by id, to send calls to the kernels that have them.
        profile.install(dataclasses.replace(settings, faults=tuple(fault.id for fault in chosen)))
        faults.install(chosen, settings)
    else:
        profile.install(settings)
    if settings.profile not in stubs.PACKAGES:
        corrupt(settings)
    elif settings.autoload:
        importlib.import_module(stubs.PACKAGES[settings.profile])
    print(
        f"hf-anydevice: the {settings.profile} device is simulated on the CPU; its speed means nothing.",
        file=sys.stderr,
    )


def corrupt(settings: Settings) -> None:
    """The last step in making a device, which for a plug-in comes with its import."""
    if settings.corrupt:
        importlib.import_module(f"{__name__}.corruption").install(settings)


def _build_name(settings: Settings) -> str:
    """Each configuration has its own kernels, so what a program learns of one must not serve another."""
    sources = sorted(
        path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".h", ".cpp")
    )
    return hashlib.sha256(repr(settings).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def _check_torch() -> None:
    import torch

    release = releases.installed()
    if release < releases.OLDEST or _UNSERVED[0] <= release <= _UNSERVED[1]:
        problem = f"runs on torch 2.4, and on 2.13 or later, and this is {torch.__version__}"
    elif torch.version.hip or torch.xpu._is_compiled():
        problem = f"needs the CPU or CUDA build of torch, and {torch.__version__} is for another GPU"
    else:
        return
    raise SimulatorError(f"the simulator {problem}. Use a new environment with PyPI's torch.")
