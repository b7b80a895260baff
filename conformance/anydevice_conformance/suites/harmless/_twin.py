"""A second process on the same device, which runs the cases that it is sent.

Usage: python -m anydevice_conformance.suites.harmless._twin PACKAGE_OF_THE_DEVICE
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from typing import IO, Any

import torch

from ._observation import Observation, observe
from ._trial import Case

# Less than the runner's default for a test, so that the message says which side hung.
_SECONDS = 240.0


class TwinError(Exception):
    """The process crashed or hung, so nothing can be said of the case."""


class Twin:
    """Starts at the first request, and again after a crash."""

    def __init__(self, device: torch.device, is_stock: bool, seconds: float = _SECONDS) -> None:
        self._device, self._seconds = device, seconds
        self._variables = {"HF_ANYDEVICE": "0"} if is_stock else {}
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_busy = False

    def begin(self, case: Case, on_cpu: bool = False) -> None:
        if self._is_busy:  # an interrupted test left its answer behind
            self.close()
        requests = (self._process or self._start()).stdin
        assert requests
        self._is_busy = True
        with contextlib.suppress(BrokenPipeError):  # `finish` reports the crash
            requests.write(pickle.dumps((case, "cpu" if on_cpu else str(self._device))))

    def finish(self) -> Observation:
        try:
            reply = self._replies.get(timeout=self._seconds)
        except queue.Empty:
            self.close()
            raise TwinError(f"The second process gave no answer in {self._seconds:g} s.") from None
        if reply is None:
            self.close()
            raise TwinError("The second process ended without an answer.")
        self._is_busy = False
        return reply

    def observe(self, case: Case, on_cpu: bool = False) -> Observation:
        self.begin(case, on_cpu)
        return self.finish()

    def close(self) -> None:
        if self._process is not None:
            assert self._process.stdin
            self._process.kill()
            self._process.wait()
            self._process.stdin.close()
        self._process, self._is_busy = None, False

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, _provider_of(self._device)],
            env={**os.environ, **self._variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_collect, args=(self._process.stdout, self._replies), daemon=True).start()
        return self._process


def _provider_of(device: torch.device) -> str:
    """The package to import for this device, since torch does not load every plug-in itself."""
    runtime: Any = torch.get_device_module(device.type)
    return getattr(runtime, "__module__", getattr(runtime, "__name__", "torch")).partition(".")[0]


# What stands before this line in the pipe was printed while Python and torch started.
_READY = b"\nready to run cases\n"


def _collect(pipe: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    try:
        with pipe, open(pipe.fileno(), "rb", closefd=False) as buffered:
            next((line for line in buffered if line == _READY[1:]), None)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    replies.put(pickle.load(buffered))
    finally:
        replies.put(None)


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)  # the worker is gone, and a case that hangs would hold the device for ever


def _serve(provider: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a case prints must not get among the replies
    requests: queue.SimpleQueue[tuple[Case, str]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    importlib.import_module(provider)
    replies.write(_READY)
    while True:
        case, device = requests.get()
        pickle.dump(observe(case, torch.device(device)), replies)
        replies.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
