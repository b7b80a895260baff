"""Runs the suites that the user asked for, and writes a result file for each device."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from .. import results, upstream
from ..errors import ConformanceError
from ..expectations import Expectations
from ..results import (
    FAILING,
    NOT_RUN,
    STOCK_ONLY_SUITE,
    Device,
    Environment,
    Kind,
    Outcome,
    Result,
    Status,
    Test,
)
from . import catalogue, questions, targets
from .catalogue import Part
from .journal import Journal
from .progress import LiveProgress
from .publishing import public_result
from .schedule import COMPARED, Lane, Schedule, Stopped, seems_broken


@dataclasses.dataclass(frozen=True)
class Options:
    out: Path
    suites: Sequence[str] = ()
    profiles: Sequence[str] = ()
    keywords: str = ""
    tests: Sequence[str] = ()
    checkouts: Sequence[Path] = ()
    known_failures: Path | None = None
    jobs: int = 1
    timeout: float = 300
    # By `time.monotonic`. The run then stops as after Ctrl-C.
    deadline: float = math.inf
    # Whether to record the device's errata, our kernels' trials and their speed.
    asks_questions: bool = False


def run(options: Options, console: Console) -> dict[Path, Result]:
    """After Ctrl-C the results are unfinished, and the same call goes on from there."""
    suites = catalogue.choose(options.suites, options.tests)
    checkouts = upstream.by_library(options.checkouts)
    console.print("Starting the devices. A simulated one is compiled the first time, which takes a while.")
    devices = targets.find(options.profiles)
    in_software = any(device.kind is Kind.SOFTWARE for device in devices)
    parts = [
        part
        for suite in suites
        for part in catalogue.prepare(suite, checkouts, options.keywords, options.tests, in_software)
    ]
    return run_parts(parts, devices, options, console)


def run_parts(
    parts: Sequence[Part], devices: Sequence[Device], options: Options, console: Console
) -> dict[Path, Result]:
    nothing_selected = ConformanceError("no test is selected. Check --suite, --test and -k.")
    if not parts:
        raise nothing_selected
    environment = targets.environment()
    expectations = {device: Expectations(device, environment, options.known_failures) for device in devices}
    for part in parts:
        for note in part.notes:
            console.print(note, style="yellow")
    selection = [(part.pytest_arguments(), part.only, part.notes) for part in parts]
    journal = Journal.begin(options.out, [devices, environment, selection, targets.skipped_fixes()])
    if journal.outcomes:
        console.print(
            f"Going on after {len(journal.outcomes)} outcomes. To start again instead, delete {journal.path}"
        )
    # Some checks measure the card's free memory, which any other process of ours would change.
    jobs = options.jobs if all(device.kind is Kind.SIMULATED for device in devices) else 1
    is_finished = is_saved = False
    try:
        try:
            with LiveProgress(console, options.deadline) as progress:
                schedule = Schedule(journal, progress, jobs, options.timeout, options.deadline)
                # What only hardware can tell us comes first, and gets all the time that it needs.
                schedule.run(devices, [part for part in parts if part.suite == STOCK_ONLY_SUITE])
                for device in devices if options.asks_questions else ():
                    questions.ask(device, journal, console, options.deadline)
                schedule.run(devices, [part for part in parts if part.suite != STOCK_ONLY_SUITE])
            is_finished = True
        except (KeyboardInterrupt, Stopped) as reason:
            why = "The time is up" if isinstance(reason, Stopped) else "Interrupted"
            console.print(f"{why}. Nothing is lost: the same command goes on from here.", style="yellow")
        if is_finished and not journal.outcomes:
            raise nothing_selected
        for wanted in options.tests if is_finished else ():
            if not any(catalogue.is_under(test, wanted) for _, test in journal.outcomes):
                console.print(f"There is no test {wanted}", style="yellow")
        written = {}
        for device in devices:
            result = _assemble(journal, parts, device, environment, expectations[device], is_finished)
            if options.asks_questions:
                questions.add_answers(result, device, journal)
            name = re.sub(r"[^a-z0-9]+", "-", f"{result.device.name} {device.kind}")[:100]
            path = options.out / f"{name}-{journal.started:%Y%m%d-%H%M%S}.json"
            results.write(result, path)
            written[path] = result
        is_saved = True
        return written
    finally:
        journal.close(keep=bool(journal.outcomes) and not (is_finished and is_saved))


def _assemble(
    journal: Journal,
    parts: Sequence[Part],
    device: Device,
    environment: Environment,
    expectations: Expectations,
    is_finished: bool,
) -> Result:
    lanes = [lane.name for lane in (Lane(None, "cpu"), Lane(device, "stock"), Lane(device, "patched"))]
    features: dict[str, str] = {}
    ids_from_checkouts: set[str] = set()
    for part in parts:
        for lane in reversed(lanes):
            features |= (listed := journal.listed.get((lane, part.name), {}))
            ids_from_checkouts.update(listed if part.is_checkout else ())
            if (lane, part.suite) in journal.outcomes:
                features[part.suite] = "collection"
    # Where another lane could list a file's tests, they speak for it.
    containers = {
        test_id.partition(mark)[0] for test_id in features if "::" in test_id for mark in ("::", "/")
    }
    tests = []
    for test_id, feature in features.items():
        if test_id in containers:
            continue
        cpu, stock, patched = (journal.outcome(lane, test_id) for lane in lanes)
        if is_finished and stock is patched is NOT_RUN:
            stock = patched = Outcome(Status.SKIP, "the test exists only on the CPU")
        is_mended = stock.counted in FAILING and patched.status is Status.PASS
        fixes = journal.mended.get((lanes[-1], test_id), ()) if is_mended else ()
        known, doubt = expectations.of(test_id), _doubt(journal, device, test_id)
        tests.append(Test(test_id, feature, cpu, stock, patched, fixes, known, doubt))
    notes = [note for part in parts for note in part.notes]
    notes += [note for lane, note in journal.notes if lane in lanes]
    if skipped := targets.skipped_fixes():
        notes.append(f"Patched ran with HF_ANYDEVICE_SKIP={skipped}.")
    result = Result(started=journal.started, device=device, environment=environment, notes=notes, tests=tests)
    result.finished = is_finished
    return public_result(result, ids_from_checkouts)


def _doubt(journal: Journal, device: Device, test_id: str) -> str:
    if not seems_broken(journal, device, test_id) or seems_broken(journal, device, test_id, is_repeat=True):
        return ""
    stock, patched = (journal.outcome(Lane(device, mode, True).name, test_id).counted for mode in COMPARED)
    if patched is Status.PASS:
        return "No fix is blamed, because it passed with the fixes when it was repeated."
    if stock in FAILING:
        return "No fix is blamed, because it also failed without the fixes when it was repeated."
    return "No fix is blamed yet, because it has not been repeated."
