"""Simulated MPS, ROCm, MLU and OpenCL devices for torch's CPU build, chosen with `HF_ANYDEVICE_SIMULATE`.

They prove logic, never a kernel's numerics or speed. Nothing here is public API.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys

from . import stubs
from .errors import SimulatorError
from .settings import Settings, parse

__all__ = ["SimulatorError", "check", "install", "parse", "prepare"]

TORCH_RELEASE = "2.13."

# Set once this process has its device.
active: Settings | None = None


def prepare(text: str) -> None:
    """What must precede `import torch`: libraries look for a plug-in before they import either."""
    stubs.reveal(parse(text).profile)


def check(text: str) -> Settings:
    """Refuse what cannot be simulated here, as far as can be told without torch."""
    settings = parse(text)
    if sys.platform != "linux":
        raise SimulatorError("the simulator runs on Linux only. Use this machine's own device instead.")
    if not all(map(importlib.util.find_spec, ("filelock", "platformdirs", "yaml"))):
        raise SimulatorError("the simulator needs the extra `simulator`: install `hf-anydevice[simulator]`.")
    stubs.refuse_real_plug_in(settings.profile)
    return settings


def install(text: str) -> None:
    """Give this process its device. It must be the last step of `import torch`."""
    global active
    import torch

    settings = check(text)
    has_own_device = (
        torch.backends.cuda.is_built() or torch.backends.mps.is_built() or torch.xpu._is_compiled()
    )
    # The C++ rebuilds some of torch's own objects in place, which is safe only where it was checked.
    if not torch.__version__.startswith(TORCH_RELEASE) or has_own_device:
        raise SimulatorError(
            f"the simulator needs the CPU build of torch {TORCH_RELEASE}0, and this is {torch.__version__}. "
            f"In a new environment: pip install torch=={TORCH_RELEASE}0 "
            "--index-url https://download.pytorch.org/whl/cpu"
        )
    active = settings
    importlib.import_module(f"{__name__}.profiles.{settings.profile}").install(settings)
    if settings.autoload and settings.profile in stubs.PACKAGES:
        importlib.import_module(stubs.PACKAGES[settings.profile])
    print(
        f"hf-anydevice: the {settings.profile} device is simulated on the CPU; its speed means nothing.",
        file=sys.stderr,
    )
