"""Decides when fixes are applied: as their modules arrive, or by hand."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from . import _notebook, _variables
from ._messages import UsageError, warn_once

if TYPE_CHECKING:
    from .backends import Backend
    from .patching import FixStatus, Registry


class Activation:
    def __init__(self, is_imported: Callable[[str], bool], watch: Callable[[Iterable[str]], None]) -> None:
        """`watch` is given the names of further modules, whose import must call `on_import`."""
        self._is_imported, self._watch = is_imported, watch
        # Never held during an import: its holder could wait for a module whose importer waits for it.
        self._lock = threading.RLock()
        self._is_wanted = True
        # The backend and the plug-in that the registry is working for. None on a machine that needs no fix.
        self._served: tuple[Backend, Backend | None] | None = None
        self._registries: list[Registry] = []
        self._stop_listening: Callable[[], None] | None = None

    def on_import(self, module: str) -> None:
        """Called after each watched module has been imported, from torch onwards."""
        try:
            if not self._start_serving() and self._served is not None:
                self._registry().apply_for(module)
            self._follow_with_tools(module)
        except Exception as error:  # the user's import must succeed whatever becomes of ours
            warn_once(f"could not start ({type(error).__name__}: {error}). Try `hf-anydevice doctor`.")

    def activate(self) -> None:
        self._is_wanted = True
        if self._is_imported("torch"):
            self._start_serving()
            self._follow_with_tools("torch")

    def deactivate(self) -> None:
        with self._lock:
            self._is_wanted = False
            self._stop_serving()

    def follow_redirect(self, _cell: object = None) -> None:
        """Starts or ends the redirect as its variable now says. A notebook may set that in any cell."""
        if not _variables.redirect_is_on():
            self._stop_redirect()
        elif self._is_imported("torch"):
            self._follow_with_tools("torch")

    def status(self) -> list[FixStatus]:
        from .patching import State

        if not _variables.fixes_are_on():
            idle = State.SKIPPED, "HF_ANYDEVICE turns every fix off"
        elif not self._is_wanted:
            idle = State.SKIPPED, "deactivate() was called"
        elif not self._is_imported("torch"):
            idle = State.WAITING, "torch is not imported yet"
        else:
            self.activate()
            idle = State.NOT_NEEDED, "this machine has no device that hf-anydevice serves"
        return self._registry().status(idle, self._skipped())

    def _start_serving(self) -> bool:
        """Apply what is due if a device has just appeared: a plug-in can be imported at any time."""
        from . import backends

        backend = backends.current()  # also with the fixes off: HF_ANYDEVICE_DEVICE imports its plug-in
        if backend is None or not _variables.fixes_are_on():
            return False
        found = backend, backends.plugin()
        with self._lock:
            if not self._is_wanted or found == self._served:
                return False
            self._stop_serving()
            self._served = found
            self._stop_listening = _notebook.listen("pre_run_cell", self.follow_redirect)
        self._registry().start(backend, self._skipped())
        return True

    def _stop_redirect(self) -> None:
        if redirect := sys.modules.get(f"{__package__}.cuda_compat.redirect"):
            redirect.stop()

    def _stop_serving(self) -> None:
        if self._stop_listening is not None:
            self._stop_listening()
            self._stop_listening = None
        self._stop_redirect()  # it lies on top of the fixes
        if on_cpu := sys.modules.get(f"{__package__}.diagnose.on_cpu"):
            on_cpu.stop()  # and so does this
        self._served = None
        for registry in self._registries:
            registry.stop()

    def _follow_with_tools(self, module: str) -> None:
        """Starts the tools that environment variables ask for. Child processes inherit those."""
        if self._is_wanted and _variables.operators_on_cpu():
            from .diagnose import on_cpu

            on_cpu.start()
        if self._is_wanted and _variables.redirect_is_on():
            from . import backends
            from .cuda_compat import redirect

            self._watch(redirect.WAITS_FOR)
            redirect.start(backends.current())
            redirect.on_import(module)
        if _variables.PROFILER_REQUEST in os.environ or _variables.VERIFIER_REQUEST in os.environ:
            from .diagnose import requested

            requested.start()

    def _skipped(self) -> set[str]:
        from ._catalogue import check_skipped

        names = self._registry().names
        try:
            check_skipped()
        except UsageError as error:
            warn_once(str(error))
        return _variables.skipped_fixes().intersection(names)

    def _registry(self) -> Registry:
        if not self._registries:
            from ._catalogue import catalogue
            from .patching import Registry

            fixes = catalogue()
            self._watch([module for fix in fixes for module in fix.waits_for])
            self._registries.append(Registry(fixes, self._is_imported))
        return self._registries[0]  # the same for two threads that each made one
