"""The runner's hold on a worker. One that crashes or hangs is replaced, at the cost of one test."""

from __future__ import annotations

import contextlib
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
import psutil

from ..errors import ConformanceError
from ..results import Outcome, Status
from .protocol import Collected, Ran, Refused, Reply, Request

_COLLECTION_SECONDS = 900
_LOG_TAIL_BYTES = 20_000
# Ctrl-C is for the runner, and must not be taken for a crash. A group is better than a session, where
# Linux would forget that the run was started with `nice`.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)


class Stopped(Exception):
    """The run was interrupted, so the test in hand has no outcome."""


class Worker:
    def __init__(
        self, suite: str, arguments: Sequence[str], variables: Mapping[str, str], stop: threading.Event
    ) -> None:
        self._suite, self._arguments, self._variables, self._stop = suite, arguments, variables, stop
        self._process: _Process | None = None

    def collect(self) -> Collected:
        self.close()
        self._process = _Process([self._suite, *self._arguments], self._variables, self._stop)
        reply = self._process.receive(_COLLECTION_SECONDS)
        if isinstance(reply, Collected):
            return reply
        self.close()
        if isinstance(reply, Refused):
            raise ConformanceError(f"{reply.reason}. -k takes words joined by `and`, `or` and `not`.")
        assert isinstance(reply, Outcome)
        return Collected([], {self._suite: reply})

    def run(self, request: Request) -> Ran:
        if self._process is None:
            collected = self.collect()
            if self._process is None:
                return Ran(collected.files[self._suite])
        self._process.send(request)
        reply = self._process.receive(request.seconds)
        if isinstance(reply, Ran):
            return reply
        self.close()
        assert isinstance(reply, Outcome)
        return Ran(reply)

    def close(self) -> None:
        if self._process is not None:
            self._process.end()
            self._process = None


class _Process:
    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str], stop: threading.Event) -> None:
        self._stop = stop
        # Tests write into their working and temporary folders, and a crash cleans up neither.
        self._folder = tempfile.TemporaryDirectory(prefix="conf-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "worker.log")
        self._log_start = 0
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", *arguments],
                env={**variables, "TMPDIR": self._folder.name},
                cwd=self._folder.name,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                **_OWN_GROUP,
            )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._child.stdout,), daemon=True).start()

    def send(self, request: Request) -> None:
        assert self._child.stdin
        self._log_start = self._log.stat().st_size
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the crash
            self._child.stdin.write(msgspec.json.encode(request) + b"\n")

    def receive(self, seconds: float) -> Reply | Outcome:
        """An `Outcome` is a crash or a timeout."""
        started = time.monotonic()
        while not self._stop.is_set():
            # Not by the end of the pipe: a process that the test forked may still hold that open.
            status = self._child.poll()
            with contextlib.suppress(queue.Empty, msgspec.DecodeError):  # a start-up hook may print
                return msgspec.json.decode(self._lines.get(timeout=0.1), type=Reply)
            elapsed = round(time.monotonic() - started, 3)
            if status is not None:
                return Outcome(Status.CRASH, self._with_log(_describe_exit(status)), elapsed)
            if elapsed > seconds:
                return Outcome(Status.TIMEOUT, self._with_log(f"No result after {seconds:g} s."), elapsed)
        raise Stopped

    def end(self) -> None:
        if self._child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(self._child.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
            self._child.kill()
        self._child.wait()
        assert self._child.stdin
        self._child.stdin.close()
        self._folder.cleanup()

    def _listen(self, output: IO[bytes]) -> None:
        with output, open(output.fileno(), "rb", closefd=False) as buffered:
            for line in buffered:
                self._lines.put(line)

    def _with_log(self, summary: str) -> str:
        with self._log.open("rb") as log:
            start = max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES)
            log.seek(start)
            if start > self._log_start:
                log.readline()
            return f"{summary}\n\n{log.read().decode(errors='replace')}".strip()


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"The process was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"The process exited with status {status}."
