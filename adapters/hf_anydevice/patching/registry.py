"""Applies each fix when its module is there, and keeps what came of it."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING

from .._messages import warn
from .fix import Fix, NotNeeded
from .patcher import Patcher, rebind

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


@dataclass
class _Attempt:
    """One fix at work on one of its modules."""

    fix: Fix
    module: str
    patcher: Patcher
    state: State = State.APPLIED
    reason: str = ""


class Registry:
    def __init__(self, fixes: Sequence[Fix], is_imported: Callable[[str], bool]) -> None:
        self.names = [fix.name for fix in fixes]
        self._fixes = fixes
        self._is_imported = is_imported
        self._backend: Backend | None = None
        self._skipped: Collection[str] = ()
        self._waiting: dict[str, list[Fix]] = {}
        self._attempts: list[_Attempt] = []
        self._failed: set[str] = set()

    def start(self, backend: Backend, skipped: Collection[str]) -> None:
        self.stop()
        self._backend, self._skipped = backend, skipped
        for fix in self._fixes:
            if fix.name not in skipped:
                for module in fix.waits_for:
                    self._waiting.setdefault(module, []).append(fix)
        for module in dict.fromkeys([*self._waiting, *sys.modules]):
            if self._is_imported(module):
                self.apply_for(module)
        # These modules were imported before their fixes, so anyone may hold their functions by any name.
        rebind(swap for attempt in self._attempts for swap in attempt.patcher.swaps)

    def apply_for(self, module: str) -> None:
        family = ".".join(module.split(".")[:2]) + ".*"
        for fix in (*self._waiting.pop(module, ()), *self._waiting.get(family, ())):
            if self._backend is not None and fix.name not in self._failed:
                self._attempt(fix, module, self._backend)

    def stop(self) -> None:
        self._backend = None
        self._waiting.clear()
        self._failed.clear()
        while self._attempts:
            self._attempts.pop().patcher.undo()

    def status(self, idle: tuple[State, str], skipped: Collection[str]) -> list[FixStatus]:
        """`idle` and `skipped` speak for the fixes while the registry is stopped."""
        skipped = skipped if self._backend is None else self._skipped
        statuses = []
        for fix in self._fixes:
            if fix.name in skipped:
                outcome = State.SKIPPED, "named in HF_ANYDEVICE_SKIP"
            else:
                outcome = idle if self._backend is None else self._outcome(fix)
            statuses.append(FixStatus(fix.name, *outcome))
        return statuses

    def _attempt(self, fix: Fix, module: str, backend: Backend) -> None:
        attempt = _Attempt(fix, module, Patcher(), reason=fix.symptom)
        self._attempts.append(attempt)
        try:
            fix.repair(sys.modules[module], backend, attempt.patcher)
        except NotNeeded as reason:
            attempt.state, attempt.reason = State.NOT_NEEDED, str(reason)
            attempt.patcher.undo()
        except Exception as error:
            attempt.state, attempt.reason = State.FAILED, f"{type(error).__name__}: {error}"
            self._failed.add(fix.name)
            for made in reversed(self._attempts_of(fix)):
                made.patcher.undo()
            warn(f"the fix {fix.name} could not be applied ({attempt.reason}). Without it: {fix.symptom}")

    def _attempts_of(self, fix: Fix) -> list[_Attempt]:
        return [attempt for attempt in self._attempts if attempt.fix is fix]

    def _outcome(self, fix: Fix) -> tuple[State, str]:
        reasons = {attempt.state: attempt.reason for attempt in self._attempts_of(fix)}
        for state in (State.FAILED, State.APPLIED):
            if state in reasons:
                return state, reasons[state]
        for module in fix.waits_for:
            if module in self._waiting and _is_installed(module.removesuffix(".*")):
                return State.WAITING, f"{module} is not imported yet"
        return State.NOT_NEEDED, reasons.get(State.NOT_NEEDED, f"{fix.waits_for[0]} is not installed")


def _is_installed(module: str) -> bool:
    """`find_spec` alone would import the packages on the way."""
    package, *parts = module.split(".")
    spec = find_spec(package)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec is not None
