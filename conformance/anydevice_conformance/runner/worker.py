"""The child process. It runs pytest on the tests that the journal lacks, and records each outcome."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import random
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

import hf_anydevice

from ..results import FAILING, Outcome, Status
from . import children, seeding
from .attribution import find_fix
from .job import IN_HAND, Job
from .journal import Finished, Journal, Listed, Mended, Noted

_COLLECTION_SECONDS = 900


class _Plugin:
    def __init__(self, job: Job) -> None:
        self._job, self._journal, self._in_hand = job, Journal(job.journal), Path(IN_HAND).resolve()
        self._features: dict[str, str] = {}
        self._reports: list[pytest.TestReport] = []
        self._frozen_modules = 0
        self._generators: list[random.Random] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not report.passed and not self._job.mended:
            self._features[self._file_id(collector)] = "collection"
            status = Status.SKIP if report.skipped else Status.ERROR
            self._record(self._file_id(collector), Outcome(status, _message(report)))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        job = self._job
        chosen = [item for item in items if job.part.selects(self._id(item))]
        self._features |= {self._id(item): _feature(item) for item in chosen}
        if job.mended:
            wanted = {test for test in job.mended if (job.lane, test) not in self._journal.mended}
            items[:] = [item for item in chosen if self._id(item) in wanted]
        else:
            own = chosen[len(chosen) * job.shard // job.shards : len(chosen) * (job.shard + 1) // job.shards]
            items[:] = [item for item in own if (job.lane, self._id(item)) not in self._journal.outcomes]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, None]:
        self._journal.add(Listed(self._job.lane, self._job.part.name, self._features))
        _remove_rewritten_bytecode()
        self._generators = seeding.shared_generators()
        if self._job.mended:
            self._attribute(session.items)
            session.items.clear()
        if not (yield).excinfo:
            self._in_hand.unlink()
            os._exit(0)  # a device's runtime may hang or crash on its way out

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._in_hand.write_text(self._id(item), encoding="utf-8")
        os.ftruncate(2, 0)  # the log of a crash is that of its test alone
        self._reports.clear()
        self._spare_new_modules_from_collection()
        _end_after(self._job.timeout)
        seeding.seed(self._id(item), self._generators)
        if not (yield).excinfo and not self._job.mended:
            self._note_fixes(item)
            self._record(self._id(item), _outcome(self._reports))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._job.part.skips_large and item.get_closest_marker("large"):
            pytest.skip("It takes minutes on a software renderer.")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def _id(self, item: pytest.Item) -> str:
        return f"{self._file_id(item)}::{item.nodeid.partition('::')[2]}"

    def _file_id(self, node: pytest.Item | pytest.Collector) -> str:
        part = self._job.part
        if node.path.is_relative_to(part.root):
            return f"{part.suite}/{node.path.relative_to(part.root).as_posix()}"
        return part.suite

    def _record(self, test: str, outcome: Outcome) -> None:
        self._journal.add(Finished(self._job.lane, test, outcome))

    def _note_fixes(self, item: pytest.Item) -> None:
        lane, states = self._job.lane, _states()
        for state in states:
            if state.state == "failed":
                note = f"The fix {state.name} could not be applied: {state.reason}"
                if (lane, note) not in self._journal.notes:
                    self._journal.add(Noted(lane, note))
        marked = {name for marker in item.iter_markers("fix") for name in marker.args}
        if fixes := sorted(marked.intersection(state.name for state in states if state.state == "applied")):
            self._journal.add(Mended(lane, self._id(item), tuple(fixes)))

    def _attribute(self, items: list[pytest.Item]) -> None:
        found: list[str] = []
        for item in items:
            name = None
            if not self._fails_without(item, ()):
                applied = [state.name for state in _states() if state.state == "applied"]
                name = find_fix(applied, found, functools.partial(self._fails_without, item))
            if name:
                found = list(dict.fromkeys([name, *found]))
            self._journal.add(Mended(self._job.lane, self._id(item), (name,) if name else ()))

    def _fails_without(self, item: pytest.Item, fixes: tuple[str, ...]) -> bool:
        if os.environ.get("HF_ANYDEVICE_SKIP", "") != (skipped := ",".join([_ALWAYS_SKIPPED, *fixes])):
            hf_anydevice.deactivate()
            os.environ["HF_ANYDEVICE_SKIP"] = skipped
            hf_anydevice.activate()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return _outcome(self._reports).status in FAILING

    def _spare_new_modules_from_collection(self) -> None:
        """The libraries collect garbage at every turn, and each time would walk all that they imported."""
        if len(sys.modules) > self._frozen_modules + 200:
            gc.collect()
            gc.freeze()
            self._frozen_modules = len(sys.modules)


_ALWAYS_SKIPPED = os.environ.get("HF_ANYDEVICE_SKIP", "")
_IS_PATCHED = os.environ.get("HF_ANYDEVICE") == "1"


def _states() -> list[Any]:
    return list(hf_anydevice.status()) if _IS_PATCHED and "torch" in sys.modules else []


def _end_after(seconds: float) -> None:
    """pytest-timeout cannot end a kernel that holds the GIL, nor a tear-down that hangs after a failure."""
    faulthandler.dump_traceback_later(seconds, file=2, exit=True)


def _remove_rewritten_bytecode() -> None:
    """pytest caches it among our installed suites, under names that pip's uninstall would leave behind."""
    for cached in Path(__file__).parents[1].glob("suites/**/*-pytest-*.pyc"):
        with contextlib.suppress(OSError):
            cached.unlink()


def _feature(item: pytest.Item) -> str:
    marker = item.get_closest_marker("feature")
    return marker.args[0] if marker else item.path.stem.removeprefix("test_").replace("_", " ")


def _outcome(reports: list[pytest.TestReport]) -> Outcome:
    """From the reports of set-up, call and tear-down, and of any subtests."""
    whole = [report for report in reports if not hasattr(report, "context")]
    seconds = round(sum(report.duration for report in whole), 3)
    if failed := next((report for report in reports if report.failed), None):
        return Outcome(Status.FAIL if failed.when == "call" else Status.ERROR, _message(failed), seconds)
    if skipped := next((report for report in whole if report.skipped), None):
        return Outcome(Status.SKIP, _message(skipped), seconds)
    return Outcome(Status.PASS, seconds=seconds)


def _message(report: pytest.TestReport | pytest.CollectReport) -> str:
    """The error comes first, since tables show only the first line."""
    if hasattr(report, "wasxfail"):
        text = f"Expected to fail: {report.wasxfail}"
    elif isinstance(report.longrepr, tuple):
        text = report.longrepr[2].removeprefix("Skipped: ")
    elif crash := getattr(report.longrepr, "reprcrash", None):
        text = f"{crash.message}\n\n{report.longreprtext}"
    else:
        lines = report.longreprtext.splitlines()
        error = next((line[1:].strip() for line in lines if line.startswith("E ")), "")
        text = f"{error}\n\n{report.longreprtext}"
    return text.strip().encode(errors="replace").decode()


def _hide_mps() -> None:
    """Upstream's tests take any device that they see, and no variable hides this one."""
    import torch

    for module in (torch.backends.mps, torch.mps, getattr(torch, "accelerator", torch.mps)):
        module.is_available = lambda: False  # type: ignore[union-attr]


def main(job: Job) -> int:
    children.end_with_the_runner()
    faulthandler.enable(file=2)
    _end_after(_COLLECTION_SECONDS)
    if os.environ["ANYDEVICE_CONFORMANCE_DEVICE"] == "cpu" and sys.platform == "darwin":
        _hide_mps()
    if "HF_ANYDEVICE_DEVICE" in os.environ:
        hf_anydevice.device()  # selects the card that the variable names
    settings = str(Path(__file__).with_name("pytest.ini"))
    return pytest.main(["-c", settings, *job.part.pytest_arguments()], plugins=[_Plugin(job)])


if __name__ == "__main__":
    sys.exit(main(pickle.loads(Path(sys.argv[1]).read_bytes())))
