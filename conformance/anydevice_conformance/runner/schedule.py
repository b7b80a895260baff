"""Runs every part of every suite in every lane."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Any

from ..results import FAILING, NOT_RUN, STOCK_ONLY_SUITE, Device, Mode, Status
from . import job, targets
from .catalogue import Part
from .journal import Journal

COMPARED: tuple[Mode, ...] = ("stock", "patched")


@dataclass(frozen=True)
class Lane:
    """Where tests run: on the CPU, or on one device with the fixes off (stock) or on (patched)."""

    device: Device | None
    mode: Mode
    # A test that seems to be broken by a fix runs a second time.
    is_repeat: bool = False

    @property
    def name(self) -> str:
        return f"{self.device.label}, {self.mode}{', again' * self.is_repeat}" if self.device else "CPU"

    def takes(self, part: Part) -> bool:
        return self.mode == "stock" or part.suite != STOCK_ONLY_SUITE


def seems_broken(journal: Journal, device: Device | None, test_id: str, is_repeat: bool = False) -> bool:
    """Whether it passed without the fixes, and failed with them."""
    stock, patched = (journal.outcome(Lane(device, mode, is_repeat).name, test_id) for mode in COMPARED)
    return stock.status is Status.PASS and patched.counted in FAILING


class Stopped(Exception):
    """The time is up, or the run was interrupted. The test in hand has no outcome."""


# Told now and then how many tests a lane has run of a part, and how many there are.
Progress = Callable[[Lane, Part, int, int], None]


@dataclass(frozen=True)
class Schedule:
    journal: Journal
    progress: Progress
    jobs: int
    timeout: float
    # By `time.monotonic`.
    deadline: float

    def run(self, devices: Sequence[Device], parts: Sequence[Part]) -> None:
        # Patched comes before stock because it decides most verdicts, so an interrupted run tells more.
        lanes = [Lane(None, "cpu")]
        lanes += [Lane(device, mode) for mode in ("patched", "stock") for device in devices]
        by_part = [[(lane, part) for lane in lanes if lane.takes(part)] for part in parts]
        if math.isfinite(self.deadline):  # each part gets a turn in each lane before any gets what is left
            turns = [work[at : at + self.jobs] for work in by_part for at in range(0, len(work), self.jobs)]
            for place, work in enumerate(turns):
                now = time.monotonic()
                turn = replace(self, deadline=now + (self.deadline - now) / (len(turns) - place))
                with contextlib.suppress(Stopped):
                    turn._run(work)
        self._run([task for work in by_part for task in work])

    def _run(self, work: Sequence[tuple[Lane, Part]]) -> None:
        # Each process pays for its imports, so a part is split only to fill jobs that would stand idle.
        shards = max(1, self.jobs // max(1, len(work)))
        self._in_parallel(
            [
                (lane, part, {"shard": shard, "shards": shards})
                for lane, part in work
                if not self._show_progress(lane, part)
                for shard in range(shards)
            ]
        )
        # The stock lane of a part runs last, so both outcomes are known by then.
        self._in_parallel(
            [task for lane, part in work if lane.mode == "stock" for task in self._repeats(lane, part)]
        )
        self._in_parallel(
            [
                (lane, part, {"mended": tests})
                for lane, part in work
                if (tests := self._unexplained(lane, part))
            ]
        )

    def _in_parallel(self, tasks: Sequence[tuple[Lane, Part, dict[str, Any]]]) -> None:
        pool, stop = ThreadPoolExecutor(self.jobs), threading.Event()
        try:
            for future in as_completed([pool.submit(self._finish, *task, stop) for task in tasks]):
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            self.journal.catch_up()

    def _finish(self, lane: Lane, part: Part, share: dict[str, Any], stop: threading.Event) -> None:
        def meanwhile() -> None:
            if stop.is_set() or time.monotonic() > self.deadline:
                raise Stopped
            self._show_progress(lane, part)

        variables = {
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.jobs)),
            **targets.variables(lane.device, lane.mode, part.suite),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "ANYDEVICE_CONFORMANCE_SCRATCH": str(self.journal.scratch.resolve()),
            **part.variables,
        }
        wanted = job.Job(lane.name, part, self.journal.path.resolve(), self.timeout, **share)
        job.finish(wanted, variables, self.journal, meanwhile)
        self._show_progress(lane, part)

    def _show_progress(self, lane: Lane, part: Part) -> bool:
        """Also returns whether the lane has run the whole part."""
        self.journal.catch_up()
        if (listed := self.journal.listed.get((lane.name, part.name))) is None:
            return False
        done = sum((lane.name, test) in self.journal.outcomes for test in listed)
        self.progress(lane, part, done, len(listed))
        return done == len(listed)

    def _repeats(self, stock: Lane, part: Part) -> Iterator[tuple[Lane, Part, dict[str, Any]]]:
        listed = self.journal.listed.get((stock.name, part.name), ())
        suspects = [test for test in listed if seems_broken(self.journal, stock.device, test)]
        for lane in (Lane(stock.device, mode, is_repeat=True) for mode in COMPARED):
            if left := tuple(test for test in suspects if self.journal.outcome(lane.name, test) is NOT_RUN):
                yield lane, replace(part, only=left), {}

    def _unexplained(self, lane: Lane, part: Part) -> tuple[str, ...]:
        """The tests that pass only with the fixes, and whose marks do not say which fix they need."""
        stock, outcomes = Lane(lane.device, "stock").name, self.journal.outcomes
        return tuple(
            test
            for test in self.journal.listed.get((lane.name, part.name), ())
            if lane.mode == "patched"
            and (lane.name, test) not in self.journal.mended
            and outcomes.get((stock, test), NOT_RUN).counted in (Status.FAIL, Status.ERROR)
            and outcomes.get((lane.name, test), NOT_RUN).status is Status.PASS
        )
