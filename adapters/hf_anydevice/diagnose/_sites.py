"""Finds the line of the user's own code that led to a call."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from .._libraries import DEVICE_AWARE

# These modules only pass a call on, so the call is charged to whoever called them.
_RELAYS = (
    *("hf_anydevice.diagnose", "hf_anydevice.patching", "hf_anydevice.cuda_compat.redirect"),
    *("torch._jit_internal", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.overrides"),
    "torch.utils._device",
)
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib"))  # Windows writes both Lib and lib


class Site(NamedTuple):
    file: str
    line: int
    # The library's module and line that made the call, or "" if the user's line made it itself.
    inside: str


def here(frame: FrameType | None = None) -> Site:
    frame = frame or sys._getframe(1)
    inside = ""
    while frame.f_back is not None:
        module = str(frame.f_globals.get("__name__"))
        if _is_users(module, frame.f_code.co_filename):
            break
        if not inside and not module.startswith(_RELAYS):
            inside = f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno or 0, inside)


def quoted_source(file: str, line: int) -> list[str]:
    """The user's line as a report shows it, or nothing if the file cannot be read."""
    source = linecache.getline(file, line).strip()
    return [f"| {source[:100]}"] if source else []


def relative(file: str | Path) -> str:
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (OSError, ValueError):  # elsewhere, or the folder is gone
        return str(file)


@functools.lru_cache(maxsize=4096)
def _is_users(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    # Under `-m`, the package that was named is the user's, wherever it is installed.
    named = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "").partition(".")[0]
    # By name as well as by folder, because a library may be installed from a checkout.
    if package in DEVICE_AWARE:
        return False
    if package in ("__main__", "__mp_main__", named):
        return True
    file = os.path.normcase(file)
    return not (
        file.startswith((_STANDARD_LIBRARY, "<")) or "site-packages" in file or "dist-packages" in file
    )
