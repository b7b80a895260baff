"""Applies each fix when its module has been imported, and records the outcome.

It takes no lock: it runs within imports and imports more itself, so a lock could wait for a module that
waits for the lock. Threads that import at once each claim their attempts.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from .._messages import warn
from .._releases import untested
from .changes import namespaces, rebind
from .evidence import NotNeeded
from .fix import Fix
from .patcher import Patcher, undo_all

if TYPE_CHECKING:
    from ..backends import Backend


class State(str, enum.Enum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    WAITING = "waiting"
    SKIPPED = "skipped"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class FixStatus:
    name: str
    state: State
    reason: str
    # Whether the installed torch, transformers and accelerate are within the releases under test.
    tested: bool = True


@dataclass
class _Attempt:
    """One fix at work on one of its modules."""

    module: str
    spec: object  # a module that is loaded again has another, and needs its fixes again
    patcher: Patcher = field(default_factory=Patcher)
    state: State = State.APPLIED
    reason: str = ""


class _Moved:
    """What a repair gets for a module that this release lacks. Using it makes the fix fail."""

    def __init__(self, name: str) -> None:
        self.__name__, self.__spec__ = name, None

    def __getattr__(self, _: str) -> NoReturn:
        raise ModuleNotFoundError(f"this release has no {self.__name__}")


class Registry:
    def __init__(self, fixes: Sequence[Fix], is_imported: Callable[[str], bool]) -> None:
        self.names = [fix.name for fix in fixes]
        self._fixes = _in_order(fixes)
        self._is_imported = is_imported
        self._backend: Backend | None = None
        self._skipped: Collection[str] = ()
        self._waiting: dict[str, list[Fix]] = {}
        self._attempts: dict[str, dict[tuple[str, int], _Attempt]] = {name: {} for name in self.names}
        self._failed: set[str] = set()

    def start(self, backend: Backend, skipped: Collection[str]) -> None:
        self.stop()
        waiting: dict[str, list[Fix]] = {}
        for fix in self._fixes:
            for module in () if fix.name in skipped else fix.waits_for:
                waiting.setdefault(module, []).append(fix)
        self._backend, self._skipped, self._waiting = backend, skipped, waiting
        for module in dict.fromkeys([*waiting, *sys.modules]):
            if self._is_imported(module):
                self.apply_for(module)
        # These modules were imported before their fixes, so anyone may hold their functions by any name.
        rebind((swap for made in self._made(*self.names) for swap in made.patcher.swaps), namespaces())

    def apply_for(self, name: str) -> None:
        for fix in (*self._waiting.get(name, ()), *self._waiting.get(_family(name), ())):
            self._attempt(fix, name, sys.modules[name])
        # No import will ever report a module that upstream has moved, so its package's does.
        for module, fixes in self._waiting.items() if "." not in name else ():
            if module.startswith(f"{name}.") and not _is_installed(module.removesuffix(".*")):
                for fix in fixes:
                    self._attempt(fix, module, _Moved(module))

    def stop(self) -> None:
        self._backend, self._waiting = None, {}
        self._undo(*self.names)
        self._attempts = {name: {} for name in self.names}
        self._failed.clear()

    def status(self, idle: tuple[State, str], skipped: Collection[str]) -> list[FixStatus]:
        """`idle` and `skipped` speak for the fixes while the registry is stopped."""
        skipped = skipped if self._backend is None else self._skipped
        statuses = []
        for fix in self._fixes:
            if fix.name in skipped:
                outcome = State.SKIPPED, "named in HF_ANYDEVICE_SKIP"
            else:
                outcome = idle if self._backend is None else self._outcome(fix, self._backend)
            statuses.append(FixStatus(fix.name, *outcome, tested=not untested()))
        return statuses

    def _attempt(self, fix: Fix, name: str, module: Any) -> None:
        from .._modes import unobserved

        backend, attempt = self._backend, _Attempt(name, module.__spec__, reason=fix.symptom)
        if backend is None or fix.name in self._failed:
            return
        if self._attempts[fix.name].setdefault((name, id(attempt.spec)), attempt) is not attempt:
            return
        try:
            with unobserved():  # a library imports lazily, within whatever the user has switched on
                fix.require_gap(backend)
                fix.repair(module, backend, attempt.patcher)
        except NotNeeded as reason:
            attempt.state, attempt.reason = State.NOT_NEEDED, str(reason)
            attempt.patcher.undo()
        except Exception as error:
            attempt.state, attempt.reason = State.FAILED, f"{type(error).__name__}: {error}"
            self._failed.add(fix.name)
            self._undo(fix.name)
            warn(f"the fix {fix.name} could not be applied ({attempt.reason}). Without it: {fix.symptom}")
        if self._backend is None:  # another thread has stopped the registry meanwhile
            attempt.patcher.undo()

    def _made(self, *names: str) -> list[_Attempt]:
        return [attempt for name in names for attempt in list(self._attempts[name].values())]

    def _undo(self, *names: str) -> None:
        undo_all(attempt.patcher for attempt in reversed(self._made(*names)))

    def _outcome(self, fix: Fix, backend: Backend) -> tuple[State, str]:
        reasons = dict(
            (State.NOT_NEEDED, made.patcher.retired) if made.patcher.retired else (made.state, made.reason)
            for made in self._made(fix.name)
        )
        for state in (State.FAILED, State.APPLIED):
            if state in reasons:
                return state, reasons[state]
        try:
            fix.require_gap(backend)
        except NotNeeded as reason:
            return State.NOT_NEEDED, str(reason)
        seen = {name for made in self._made(fix.name) for name in (made.module, _family(made.module))}
        for module in fix.waits_for:
            if module not in seen and _is_installed(module.partition(".")[0]):
                return State.WAITING, f"{module} is not imported yet"
        return State.NOT_NEEDED, reasons.get(State.NOT_NEEDED, f"{fix.waits_for[0]} is not installed")


def _in_order(fixes: Sequence[Fix]) -> list[Fix]:
    """As given, except that a fix follows those that it names in `after`."""
    unplaced, ordered = {fix.name: fix for fix in fixes}, []

    def place(name: str) -> None:
        if fix := unplaced.pop(name, None):
            for earlier in fix.after:
                place(earlier)
            ordered.append(fix)

    for fix in fixes:
        place(fix.name)
    return ordered


def _family(module: str) -> str:
    return ".".join(module.split(".")[:2]) + ".*"


def _is_installed(module: str) -> bool:
    """`find_spec` alone would import the packages on the way."""
    if module in sys.modules:
        return True
    package, *parts = module.split(".")
    spec = find_spec(package)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        # transformers loads itself a second time, and gives its folder as a `Path`, which finders pass over.
        spec = PathFinder.find_spec(part, list(map(str, folders))) if folders else None
    return spec is not None
