"""Starts and stops the watching of a script, and writes the report."""

from __future__ import annotations

import atexit
import functools
import json
import os
import sys
import weakref
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..._messages import warn
from ...ops import cpu
from ...patching import Original, Patcher
from .._devices import backend_in_use
from .._simulation import is_simulated
from .._watching import hide_from_compiler, process_name, should_report
from ._findings import find
from ._recorder import Recorder
from ._report import Report
from ._trace import Trace
from ._watcher import Watcher


class Session:
    def __init__(self, trace: Trace | None = None) -> None:
        self._backend = backend_in_use()
        self._trace = trace
        self.recorder = Recorder(self._backend, self._trace)
        self.watcher = Watcher(self.recorder, self._trace)
        self._patch = Patcher()
        self._started = perf_counter()

    def start(self) -> None:
        self._watch_loaders()
        self._watch_explicit_waits()
        cpu.observers.append(note := functools.partial(self.recorder.note, "fallback"))
        self._patch.on_undo(lambda: cpu.observers.remove(note))
        hide_from_compiler(Watcher.__torch_function__)
        self.watcher.__enter__()

    def stop(self) -> Report:
        self.watcher.is_on = False
        if torch.overrides._get_current_function_mode() is self.watcher:  # else the script left one on top
            self.watcher.__exit__(None, None, None)
        self._patch.undo()
        tallies = self.recorder.tallies
        findings = find(tallies)
        device = "cpu"
        if self._backend is not None and (tallies.device_calls or self._backend.is_available()):
            device = self._backend.name
        else:
            findings = [finding for finding in findings if finding.kind != "model-on-cpu"]
        seconds = perf_counter() - self._started
        return Report(
            device, is_simulated(), seconds, tallies.steps, tallies.device_calls, tallies.peak_bytes, findings
        )

    def _watch_loaders(self) -> None:
        last_batch_at: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

        @self._patch.around(_BaseDataLoaderIter, "__next__")
        def next_batch(original: Original, batches: Any) -> Any:
            started = perf_counter()
            batch = original(batches)
            now = perf_counter()
            if self._trace is not None:
                self._trace.span("waiting for data", started, now - started)
            # The first batch also waits for the workers to start, and no work has preceded it.
            if batches._num_yielded > 1 and batches in last_batch_at:
                self.recorder.note(
                    "data", str(batches._num_workers), now - started, now - last_batch_at[batches]
                )
            last_batch_at[batches] = now
            return batch

    def _watch_explicit_waits(self) -> None:
        """These calls are not tensor operations, so the watcher does not see them."""

        def timed(name: str, original: Original, /, *arguments: Any, **options: Any) -> Any:
            started = perf_counter()
            result = original(*arguments, **options)
            self.recorder.note("sync", name, perf_counter() - started)
            return result

        runtime = self._backend and getattr(torch, self._backend.device_type, None)
        for module in (runtime, getattr(torch, "accelerator", None)):
            for name in ("synchronize", "empty_cache"):
                if hasattr(module, name):
                    self._patch.around(module, name)(functools.partial(timed, name))


def profile_until_exit(command_process: int, report_path: str | None, trace_path: str | None) -> None:
    """Python runs its exit handlers after an exception or Ctrl-C too, so a report is still printed."""
    trace = Trace() if trace_path else None
    session, owner = Session(trace), os.getpid()
    session.start()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: setattr(session.watcher, "is_on", False))

    @atexit.register
    def finish() -> None:
        tallies, process = session.recorder.tallies, process_name(command_process)
        # A forked child, such as a DataLoader's worker, has only a copy of its parent's counts.
        if os.getpid() != owner or not should_report(process, not (tallies.device_calls or tallies.places)):
            return
        report = session.stop()
        print(f"\n{report.text(process and f' ({process})')}", file=sys.stderr)
        if report_path:
            _write(Path(report_path), process, json.dumps(report.document(), indent=2))
        if trace_path and trace is not None:
            _write(Path(trace_path), process, json.dumps(trace.document()))


def _write(file: Path, process: str, text: str) -> None:
    if process:
        file = file.with_name(f"{file.stem}.{process}{file.suffix}")
    try:
        file.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        warn(f"could not write {file}: {error.strerror}.")
