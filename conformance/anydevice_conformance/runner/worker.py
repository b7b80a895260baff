"""A child process: pytest, which collects once and then runs one test for each request.

Usage: python -m anydevice_conformance.runner.worker SUITE ROOT PYTEST_ARGUMENT…
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import queue
import sys
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
import psutil
import pytest

import hf_anydevice

from ..results import Outcome, Status
from .protocol import Case, Collected, Ran, Refused, Reply, Request


class _Channel:
    """Takes over the standard streams, so that nothing a test prints or reads can get in the way."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb", buffering=0)
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, reply: Reply) -> None:
        self._output.write(msgspec.json.encode(reply) + b"\n")
        self._output.flush()

    def _listen(self) -> None:
        for line in self._input:
            self.requests.put(msgspec.json.decode(line, type=Request))
        # The runner was killed, and a test that hangs would now hold the device for ever.
        try:
            for child in psutil.Process().children(recursive=True):
                child.kill()
        finally:
            os._exit(1)


class _Plugin:
    def __init__(self, channel: _Channel, suite: str, root: Path) -> None:
        self._channel, self._suite, self._root = channel, suite, root
        self._files: dict[str, Outcome] = {}
        self._reports: list[pytest.TestReport] = []
        self._without: tuple[str, ...] = ()
        self._frozen_modules = 0
        self._always_skipped = os.environ.get("HF_ANYDEVICE_SKIP", "")
        self._is_patched = os.environ["HF_ANYDEVICE"] == "1"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self) -> Generator[None, Any, None]:
        raised = (yield).excinfo
        if raised and isinstance(raised[1], pytest.UsageError):
            self._channel.send(Refused(str(raised[1])))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not report.passed:
            status = Status.SKIP if report.skipped else Status.ERROR
            self._files[self._file_id(collector)] = Outcome(status, _message(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {f"{self._file_id(item)}::{item.nodeid.partition('::')[2]}": item for item in session.items}
        cases = [Case(test_id, _feature(item)) for test_id, item in items.items()]
        _remove_rewritten_bytecode()
        self._channel.send(Collected(cases, self._files))
        while True:
            request = self._channel.requests.get()
            if item := items.get(request.test):
                self._leave_out(request.without)
                self._spare_new_modules_from_collection()
                # Just before the runner gives up, tell the log where the test stands.
                faulthandler.dump_traceback_later(max(request.seconds - 1, request.seconds / 2), file=2)
                ran = self._run(item, items.get(request.next_test or ""))
                faulthandler.cancel_dump_traceback_later()
                self._channel.send(ran)
            else:
                self._channel.send(Ran(Outcome(Status.ERROR, "A second collection did not find this test.")))

    def _file_id(self, node: pytest.Item | pytest.Collector) -> str:
        if node.path.is_relative_to(self._root):
            return f"{self._suite}/{node.path.relative_to(self._root).as_posix()}"
        return self._suite

    def _leave_out(self, fixes: tuple[str, ...]) -> None:
        if fixes != self._without:
            hf_anydevice.deactivate()
            os.environ["HF_ANYDEVICE_SKIP"] = ",".join([self._always_skipped, *fixes])
            hf_anydevice.activate()
            self._without = fixes

    def _spare_new_modules_from_collection(self) -> None:
        """The libraries collect garbage at every turn, and each time would walk all that they imported."""
        if len(sys.modules) > self._frozen_modules + 200:
            gc.collect()
            gc.freeze()
            self._frozen_modules = len(sys.modules)

    def _run(self, item: pytest.Item, next_item: pytest.Item | None) -> Ran:
        self._reports.clear()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        statuses = hf_anydevice.status() if self._is_patched and "torch" in sys.modules else []
        applied = tuple(status.name for status in statuses if status.state == "applied")
        marked = {name for marker in item.iter_markers("fix") for name in marker.args}
        failed = {status.name: status.reason for status in statuses if status.state == "failed"}
        return Ran(_outcome(self._reports), applied, tuple(sorted(marked.intersection(applied))), failed)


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


def main(suite: str, root: str, *pytest_arguments: str) -> int:
    channel = _Channel()
    if os.environ["ANYDEVICE_CONFORMANCE_DEVICE"] == "cpu" and sys.platform == "darwin":
        _hide_mps()
    if "HF_ANYDEVICE_DEVICE" in os.environ:
        hf_anydevice.device()  # selects the card that the variable names
    return pytest.main(list(pytest_arguments), plugins=[_Plugin(channel, suite, Path(root))])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
