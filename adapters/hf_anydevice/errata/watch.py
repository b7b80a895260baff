"""Guards the operators whose errata a device has, or may have, and no others."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from .. import _variables
from .._messages import warn
from ..backends import Backend
from ..ops import cpu, schemas
from ..ops.guard import Guard, Test, can_guard
from ..ops.trials import machine
from . import detour, probing
from .card import PRESENT, Card, State
from .row import Erratum, Mend, When
from .table import ERRATA

_announced: set[Erratum] = set()


class Watch:
    def __init__(self, backend: Backend, skipped: Collection[str]) -> None:
        self._backend = backend
        self._key = torch._C._dispatch_key_for_device(backend.device_type)
        self.errata = [row for row in ERRATA if row.backend == backend.name and row.name not in skipped]
        self._lock = threading.RLock()
        self._cards: list[Card] = []
        self._guards: dict[Any, Guard] = {}
        # The errata that all cards have alike, so that a call need not be asked for its card.
        self._present: dict[Erratum, State] = {}

    def start(self, device: torch.device) -> None:
        """Only this card is probed now. One of another kind is probed when a call on it meets a trigger."""

        def begin() -> None:
            count = max(self._backend.card_count(), (device.index or 0) + 1)
            machines = [machine.describe(self._backend, card) for card in range(count)]
            kinds = {kind: Card(self._backend, kind, self.errata) for kind in machines}
            self._cards = [kinds[kind] for kind in machines]
            self._probe([row for row in self.errata if row.when is When.FIRST_USE], device)

        probing.apart(begin)

    def stop(self) -> None:
        with self._lock:
            self._cards = []
            self.guard()

    def examine(self, device: torch.device) -> dict[Erratum, State]:
        """Runs every probe that has no verdict yet, the large ones too."""
        probing.apart(functools.partial(self._probe, list(filter(_operators_of, self.errata)), device))
        card = self._cards[device.index or 0]
        return {erratum: card.states.get(erratum) or card.by_reports(erratum) for erratum in self.errata}

    def guard(self) -> None:
        """Call it again when a library has added operators."""
        with self._lock:
            tests: dict[tuple[Any, bool], list[Test]] = {}
            present = {}
            for erratum in self.errata:
                states = {card.states.get(erratum) for card in self._cards}
                if None in states or states & PRESENT:
                    for place, test in self._tests(erratum, is_waiting=None in states):
                        tests.setdefault(place, []).append(test)
                if len(states) == 1 and states <= PRESENT and erratum.when is not When.FIRST_CALL:
                    present[erratum] = self._cards[0].states[erratum]
            self._present = present
            for place in self._guards.keys() - tests.keys():
                self._guards.pop(place).remove()
            for place, asked in tests.items():
                if place not in self._guards:
                    self._guards[place] = Guard(place[0], self._key, above_autograd=place[1])
                self._guards[place].ask(asked)

    def _probe(self, errata: Sequence[Erratum], device: torch.device) -> None:
        with self._lock:
            ready = [erratum for erratum in errata if erratum.can_probe()]
            try:
                self._cards[device.index or 0].probe(ready, device, self.guard)
            finally:
                self.guard()

    def _tests(self, erratum: Erratum, is_waiting: bool) -> Iterator[tuple[tuple[Any, bool], Test]]:
        for mend, operator in _operators_of(erratum):
            is_on_cpu = operator.overloadpacket.__name__.rstrip("_") in _variables.operators_on_cpu()
            if is_on_cpu or not (mend.above_autograd or can_guard(operator, self._key)):
                continue
            # A form without a kernel of its own ends in one that has.
            forms = [form for form in schemas.other_forms(operator) if schemas.has_kernel(form, self._key)]
            meets = _any_call if is_waiting and erratum.when is When.FIRST_CALL else mend.trigger
            for form in (None, *forms):
                take = functools.partial(self._take, erratum, mend, operator, form)
                yield (
                    (form or operator, mend.above_autograd),
                    Test(meets, take, mend.long_side, mend.elements),
                )

    def _take(
        self, erratum: Erratum, mend: Mend, operator: Any, form: Any, /, *arguments: Any, **options: Any
    ) -> Any:
        if probing.thread.is_unmended or mend in detour.thread.under_way:
            return NotImplemented
        state = self._present.get(erratum)
        if state is None:
            state = self._state(erratum, cpu.card_of((arguments, options), self._backend))
            if state not in PRESENT or not mend.trigger(*arguments, **options):
                return NotImplemented
        if state is State.ON_CPU or mend.way_round is None:
            compute, remedy = (
                functools.partial(cpu.on_cpu, operator, self._backend),
                "The CPU computes such calls.",
            )
        else:
            compute, remedy = functools.partial(mend.way_round, operator), erratum.remedy
        if not (probing.thread.is_probing or erratum in _announced):
            _announced.add(erratum)
            warn(f"working round the erratum {erratum.name} of this device. {erratum.fault} {remedy}")
        compute = compute if form is None else functools.partial(detour.as_form, form, compute)
        return detour.run(mend, compute, arguments, options)

    def _state(self, erratum: Erratum, device: torch.device) -> State:
        card = self._cards[device.index or 0]
        if erratum not in card.states:
            if probing.thread.is_probing or self._backend.is_recording_graph() or not erratum.can_probe():
                return card.by_reports(erratum)
            try:
                probing.apart(functools.partial(self._probe, [erratum], device))
            except RuntimeError:  # no thread starts while Python exits
                return card.by_reports(erratum)
        # A probe that found no memory is left to the next run.
        return card.states.setdefault(erratum, card.by_reports(erratum))


def survey(backend: Backend, device: torch.device) -> dict[Erratum, State]:
    """The state of every erratum on this device, whether the fixes are on or off."""
    watch, device = Watch(backend, skipped=()), torch.empty(0, device=device).device
    try:
        watch.start(device)
        return watch.examine(device)
    finally:
        watch.stop()


def _operators_of(erratum: Erratum) -> list[tuple[Mend, Any]]:
    """Without those that this torch lacks, or whose library is not imported."""
    found = []
    for mend in erratum.mends:
        for qualified in mend.operators.split():
            namespace, _, name = qualified.rpartition("::")
            try:
                found.append((mend, schemas.operator(name, namespace or "aten")))
            except AttributeError:
                continue
    return found


def _any_call(*arguments: Any, **options: Any) -> bool:
    return True
