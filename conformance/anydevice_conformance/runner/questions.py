"""What only the device can tell us, beside the tests: its errata, our kernels' trials and their speed."""

from __future__ import annotations

import tempfile
import time
from typing import Any, NamedTuple

import msgspec
from rich.console import Console

from ..results import Decoding, Device, Mode, Result, Rungs
from . import children, targets
from .journal import Answered, Journal
from .schedule import Stopped


class _Question(NamedTuple):
    # In the result, and as `probe` knows it.
    field: str
    kind: Any
    subject: str
    # A trial compares with plain torch, whose faults must be worked round.
    mode: Mode


_QUESTIONS = (
    _Question("errata", dict[str, str], "the probes of known faults", "stock"),
    _Question("kernels", dict[str, Rungs], "the trials of our kernels", "patched"),
    _Question("decoding", Decoding | None, "the measurement of decoding speed", "patched"),
)
# A probe or a trial that ends its process is not run again, so the next attempt gets further.
_ATTEMPTS = 5
_LONGEST_SECONDS = 180


class _TooSlow(Exception):
    pass


def ask(device: Device, journal: Journal, console: Console, deadline: float) -> None:
    for question in _QUESTIONS:
        if (device.label, question.field) not in journal.answers:
            console.print(f"Running {question.subject}.")
            journal.add(Answered(device.label, question.field, _answer(device, question, deadline)))


def add_answers(result: Result, device: Device, journal: Journal) -> None:
    for question in _QUESTIONS:
        answer = journal.answers.get((device.label, question.field))
        if not answer:
            why = "The run stopped before" if answer is None else "A crash or a time limit ended"
            result.notes.append(f"{why} {question.subject}.")
        elif (found := msgspec.json.decode(answer, type=question.kind)) is not None:
            setattr(result, question.field, found)


def _answer(device: Device, question: _Question, deadline: float) -> str:
    """As JSON. It is empty if there is none."""
    limit = time.monotonic() + _LONGEST_SECONDS

    def meanwhile() -> None:
        if time.monotonic() > min(deadline, limit):
            raise Stopped if deadline < limit else _TooSlow

    variables = targets.variables(device, question.mode, suite="")
    for _ in range(_ATTEMPTS):
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
            try:
                children.run("probe", question.field, meanwhile, env=variables, stdout=output, stderr=log)
            except _TooSlow:
                break
            output.seek(0)
            # A runtime may print too, and may crash on its way out.
            for line in reversed(output.read().splitlines()):
                try:
                    msgspec.json.decode(line, type=question.kind)
                except msgspec.DecodeError:
                    continue
                return line.decode()
    return ""
