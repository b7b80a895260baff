"""torch's one slot for a device plug-in: who is in it, and putting a plug-in there."""

from __future__ import annotations

import importlib
import sys

import torch

from .._messages import UsageError

# Plug-ins that cannot be imported beside another, and the device type of each.
RUNTIMES = {"pytorch_ocl": "ocl", "torch_mlu": "mlu", "torchvulkan": "vulkan"}


class StillImporting(Exception):
    """The plug-in imported torch, and so it is being asked for before it has registered its device."""


def occupant() -> str | None:
    device_type = torch._C._get_privateuse1_backend_name()
    return device_type if device_type in vars(torch) else None


def load(device_type: str, runtime: str, how_to_install: str) -> None:
    if occupant() == device_type:
        return
    refuse_second(device_type, runtime)
    if is_importing(runtime):
        raise StillImporting
    try:
        importlib.import_module(runtime)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == runtime
        problem = "is not installed" if is_missing else f"failed to load ({type(error).__name__}: {error})"
        raise UsageError(
            f"HF_ANYDEVICE_DEVICE is {device_type}, and its plug-in {runtime} {problem}. {how_to_install}"
        ) from error


def refuse_second(device_type: str, runtime: str) -> None:
    """Before the import, because the second plug-in's library would overwrite the kernels of the first."""
    rivals = [RUNTIMES[name] for name in RUNTIMES if name != runtime and is_importing(name)]
    if (rival := occupant() or next(iter(rivals), None)) not in (None, device_type):
        raise UsageError(
            f"{runtime} cannot be loaded beside the {rival} plug-in: torch has room for one device plug-in "
            "in a process. Import only one, and let HF_ANYDEVICE_DEVICE name the same one or none."
        )


def is_importing(module: str) -> bool:
    """Whether the code of this module, or of its top package, is still running."""
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in (module, module.partition(".")[0]))
    return any(getattr(spec, "_initializing", False) for spec in specs)
