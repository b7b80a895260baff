"""Runs every part of every suite in every lane, and puts what happens into the journal."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from ..results import FAILING, STOCK_ONLY_SUITE, Device, Mode, Outcome, Status
from . import targets
from .attribution import find_fix
from .catalogue import Part
from .journal import Finished, Journal, Listed, Mended, Noted
from .privacy import scrub
from .protocol import Request
from .workers import Worker

_PYTEST_SETTINGS = Path(__file__).with_name("pytest.ini")


@dataclass(frozen=True)
class Lane:
    """One column of a run. All its devices share the CPU's lane."""

    device: Device | None
    mode: Mode

    @property
    def name(self) -> str:
        return f"{self.device.label}, {self.mode}" if self.device else "CPU"

    def takes(self, part: Part) -> bool:
        return self.mode == "stock" or part.suite != STOCK_ONLY_SUITE


# Told after each step how many tests a lane has run of a part, and how many there are.
Progress = Callable[[Lane, Part, int, int], None]


class Schedule:
    def __init__(
        self,
        devices: Sequence[Device],
        parts: Sequence[Part],
        journal: Journal,
        progress: Progress,
        jobs: int,
        timeout: float,
    ) -> None:
        # Patched comes first: it decides most verdicts, so an interrupted run tells more.
        lanes = [Lane(None, "cpu")]
        lanes += [Lane(device, mode) for mode in ("patched", "stock") for device in devices]
        self._work = [(lane, part) for part in parts for lane in lanes if lane.takes(part)]
        self._journal, self._progress, self._jobs, self._timeout = journal, progress, jobs, timeout
        self._stop = threading.Event()

    def run(self) -> None:
        # Each worker pays for its imports, so a part is split only to fill jobs that would stand idle.
        shards = max(1, self._jobs // len(self._work))
        self._in_parallel(
            functools.partial(self._run_shard, lane, part, shard, shards)
            for lane, part in self._work
            for shard in range(shards)
        )
        self._in_parallel(
            functools.partial(self._attribute, lane, part)
            for lane, part in self._work
            if lane.mode == "patched"
        )

    def _in_parallel(self, tasks: Iterable[Callable[[], None]]) -> None:
        pool = ThreadPoolExecutor(self._jobs)
        try:
            for future in as_completed([pool.submit(task) for task in tasks]):
                future.result()
        except BaseException:
            self._stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _worker(self, lane: Lane, part: Part) -> contextlib.closing[Worker]:
        arguments = [str(part.root), "-c", str(_PYTEST_SETTINGS), *part.pytest_arguments()]
        variables = {
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self._jobs)),
            **targets.variables(lane.device, lane.mode, part.suite),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "ANYDEVICE_CONFORMANCE_SCRATCH": str(self._journal.scratch.resolve()),
            **part.variables,
        }
        return contextlib.closing(Worker(part.suite, arguments, variables, self._stop))

    def _pending(self, lane: Lane, part: Part) -> list[str] | None:
        """None if this lane has yet to collect the part."""
        if (listed := self._journal.listed.get((lane.name, part.name))) is None:
            return None
        pending = [test for test in listed if (lane.name, test) not in self._journal.outcomes]
        self._progress(lane, part, len(listed) - len(pending), len(listed))
        return pending

    def _run_shard(self, lane: Lane, part: Part, shard: int, shards: int) -> None:
        if self._pending(lane, part) == []:
            return
        with self._worker(lane, part) as worker:
            collected = worker.collect()
            features = {case.id: case.feature for case in collected.cases if part.selects(case.id)}
            own = list(features)[len(features) * shard // shards : len(features) * (shard + 1) // shards]
            for file, outcome in collected.files.items():
                features[file] = "collection"
                self._record(lane, file, outcome)
            # Another shard's worker may have listed tests that this one died before finding.
            earlier = self._journal.listed.get((lane.name, part.name), {})
            self._journal.add(Listed(lane.name, part.name, earlier | features))
            pending = set(self._pending(lane, part) or ()).intersection(own)
            tests = [test for test in own if test in pending]
            for test, next_test in zip_longest(tests, tests[1:]):
                ran = worker.run(Request(test, self._timeout, next_test))
                for name, reason in ran.failed.items():
                    note = scrub(f"The fix {name} could not be applied: {reason}")
                    if (lane.name, note) not in self._journal.notes:
                        self._journal.add(Noted(lane.name, note))
                if ran.marked:
                    self._journal.add(Mended(lane.name, test, ran.marked))
                self._record(lane, test, ran.outcome)
                self._pending(lane, part)

    def _record(self, lane: Lane, test: str, outcome: Outcome) -> None:
        self._journal.add(
            Finished(lane.name, test, Outcome(outcome.status, scrub(outcome.message), outcome.seconds))
        )

    def _attribute(self, lane: Lane, part: Part) -> None:
        """Name the fix for each mended test whose markers do not."""
        stock = Lane(lane.device, "stock").name
        outcomes = self._journal.outcomes
        tests = [
            test
            for test in self._journal.listed[lane.name, part.name]
            if (lane.name, test) not in self._journal.mended
            and (stock, test) in outcomes
            and outcomes[stock, test].counted in (Status.FAIL, Status.ERROR)
            and outcomes[lane.name, test].status is Status.PASS
        ]
        found: list[str] = []
        with self._worker(lane, part) as worker:

            def fails_without(test: str, fixes: tuple[str, ...]) -> bool:
                return worker.run(Request(test, self._timeout, without=fixes)).outcome.status in FAILING

            for test in tests:
                again = worker.run(Request(test, self._timeout))
                name = None
                if again.outcome.status is Status.PASS:
                    name = find_fix(again.applied, found, functools.partial(fails_without, test))
                if name:
                    found = list(dict.fromkeys([name, *found]))
                self._journal.add(Mended(lane.name, test, (name,) if name else ()))
