"""Which errata one kind of card has."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from ..backends import Backend
from ..ops.trials.apart import leaving_no_trace
from ..ops.trials.machine import Machine
from ..ops.trials.store import Store, edition_of
from . import probing
from .row import Erratum


class Verdict(str, enum.Enum):
    """What a probe found."""

    ABSENT = "absent"
    WORKED_ROUND = "worked-round"
    # The way round is wrong too.
    ON_CPU = "on-cpu"
    # The device cannot run the probe, for want of a dtype or an operator.
    UNTRIED = "untried"
    # Written before a probe runs, and so left behind by one that ends the process.
    FATAL = "fatal"


class State(str, enum.Enum):
    ABSENT = "absent"
    WORKED_ROUND = "worked round"
    ON_CPU = "worked round on the CPU"
    # No probe has spoken, so the reports decide.
    REPORTED = "reported for such machines, and worked round"
    UNREPORTED = "not reported for such machines"


PRESENT = frozenset({State.WORKED_ROUND, State.ON_CPU, State.REPORTED})
_STATES = {
    Verdict.ABSENT: State.ABSENT,
    Verdict.WORKED_ROUND: State.WORKED_ROUND,
    Verdict.ON_CPU: State.ON_CPU,
    Verdict.FATAL: State.WORKED_ROUND,
}


class Card:
    def __init__(self, backend: Backend, machine: Machine, errata: Sequence[Erratum]) -> None:
        self.machine = machine
        self._backend = backend
        self._store = Store("errata", Verdict, machine, edition_of(Path(__file__).parent))
        # An erratum that is missing here still waits for its probe.
        self.states = {
            erratum: self.by_reports(erratum)
            for erratum in errata
            if erratum.probe is None or (erratum.trusts_reports and erratum.is_reported_on(machine))
        }
        # Another process may be in the midst of a probe that it has marked as fatal.
        final = {name: verdict for name, verdict in self._store.read().items() if verdict != Verdict.FATAL}
        self._accept(errata, final)

    def by_reports(self, erratum: Erratum) -> State:
        return State.REPORTED if erratum.is_reported_on(self.machine) else State.UNREPORTED

    def probe(self, errata: Sequence[Erratum], device: torch.device, guard: Callable[[], None]) -> None:
        """`guard` puts the ways round in place for `states`. A probe that finds no memory keeps waiting."""
        if all(erratum in self.states for erratum in errata):
            return
        with self._store.locked(), leaving_no_trace(self._backend, device):
            verdicts = self._store.read()
            self._accept(errata, verdicts)

            def record(erratum: Erratum, judge: Callable[[Erratum, torch.device], Verdict | None]) -> None:
                self._store.write(verdicts | {erratum.name: Verdict.FATAL})
                if verdict := judge(erratum, device):
                    verdicts[erratum.name] = verdict
                    self.states[erratum] = _STATES.get(verdict) or self.by_reports(erratum)

            waiting = [erratum for erratum in errata if erratum not in self.states]
            for erratum in waiting:
                record(erratum, self._try_kernel)
            # Only now, since one way round may lead through the operator of another.
            guard()
            for erratum in waiting:
                if verdicts.get(erratum.name) == Verdict.WORKED_ROUND:
                    record(erratum, self._try_way_round)
            self._store.write(verdicts)

    def _accept(self, errata: Sequence[Erratum], verdicts: Mapping[str, Verdict]) -> None:
        for erratum in errata:
            if verdict := verdicts.get(erratum.name):
                self.states.setdefault(erratum, _STATES.get(verdict) or self.by_reports(erratum))

    def _try_kernel(self, erratum: Erratum, device: torch.device) -> Verdict | None:
        try:
            with probing.unmended():
                return Verdict.ABSENT if probing.is_right(erratum, device) else Verdict.WORKED_ROUND
        except Exception as error:
            if self._backend.is_out_of_memory(error):
                return None
            return Verdict.WORKED_ROUND if erratum.raises else Verdict.UNTRIED

    def _try_way_round(self, erratum: Erratum, device: torch.device) -> Verdict | None:
        try:
            return Verdict.WORKED_ROUND if probing.is_right(erratum, device) else Verdict.ON_CPU
        except Exception as error:
            if self._backend.is_out_of_memory(error):
                return None
            # If both raise, the device lacks something else that the probe needs.
            return Verdict.UNTRIED if erratum.raises else Verdict.ON_CPU
