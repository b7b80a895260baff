"""Decides when fixes are applied: as their modules arrive, or by hand."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import TYPE_CHECKING

from . import _boot, _variables
from ._messages import UsageError, warn_once

if TYPE_CHECKING:
    from .backends import Backend
    from .patching import FixStatus, Registry

_lock = threading.RLock()
_is_wanted = True
# The backend and the plug-in that the registry is working for. None on a machine that needs no fix.
_served: tuple[Backend, Backend | None] | None = None


def on_import(module: str) -> None:
    """Called once torch is there, after each module that `_boot` watches."""
    with _lock:
        try:
            if not _start_serving() and _served is not None:
                _registry().apply_for(module)
            _follow_with_tools(module)
        except Exception as error:  # the user's import must succeed whatever becomes of ours
            warn_once(f"could not start ({type(error).__name__}: {error}). Try `hf-anydevice doctor`.")


def activate() -> None:
    global _is_wanted
    _boot.start()
    with _lock:
        _is_wanted = True
        if _boot.is_imported("torch"):
            _start_serving()
            _follow_with_tools("torch")


def deactivate() -> None:
    global _is_wanted
    with _lock:
        _is_wanted = False
        _stop_serving()


def status() -> list[FixStatus]:
    from .patching import State

    with _lock:
        if not _variables.fixes_are_on():
            idle = State.SKIPPED, "HF_ANYDEVICE turns every fix off"
        elif not _is_wanted:
            idle = State.SKIPPED, "deactivate() was called"
        elif not _boot.is_imported("torch"):
            idle = State.WAITING, "torch is not imported yet"
        else:
            activate()
            idle = State.NOT_NEEDED, "this machine has no device that hf-anydevice serves"
        return _registry().status(idle, _skipped())


def _start_serving() -> bool:
    """Apply what is due if a device has just appeared: a plug-in can be imported at any time."""
    global _served
    from . import backends

    backend = backends.current()  # also with the fixes off: HF_ANYDEVICE_DEVICE imports its plug-in
    if backend is None or not (_is_wanted and _variables.fixes_are_on()):
        return False
    if (found := (backend, backends.plugin())) == _served:
        return False
    _stop_serving()
    _served = found
    _registry().start(backend, _skipped())
    return True


def _stop_serving() -> None:
    global _served
    if redirect := sys.modules.get(f"{__package__}.redirect"):
        redirect.stop()  # it lies on top of the fixes
    if _served is not None:
        _served = None
        _registry().stop()


def _follow_with_tools(module: str) -> None:
    """What `hf-anydevice run` asks for through the environment, so that child processes get it too."""
    if _is_wanted and _variables.redirect_is_on():
        from . import backends, redirect

        _boot.watched.update(redirect.WAITS_FOR)
        redirect.start(backends.current())
        redirect.on_import(module)
    if "_HF_ANYDEVICE_PROFILE" in os.environ:
        from .diagnose import profiler

        profiler.start()


def _skipped() -> set[str]:
    names = _registry().names
    try:
        _variables.check_skipped_fixes(names)
    except UsageError as error:
        warn_once(str(error))
    return _variables.skipped_fixes().intersection(names)


@functools.cache
def _registry() -> Registry:
    from .fixes import catalogue
    from .patching import Registry

    fixes = catalogue()
    _boot.watched.update(module for fix in fixes for module in fix.waits_for)
    return Registry(fixes, _boot.is_imported)
