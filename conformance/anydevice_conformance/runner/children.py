"""Starts the processes that use the device, and sees that none outlives the runner."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

# Ctrl-C is for the runner, and must not be taken for a crash. A group is better than a session, where
# Linux would forget that the run was started with `nice`.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)
if sys.platform == "win32":  # which ignores both
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
_TRIAL_THREAD = "hf-anydevice probes"
_SECONDS_TO_END = 10


def run(module: str, argument: str, meanwhile: Callable[[], None], **options: Any) -> int:
    """Gives the exit status. `meanwhile` is called often, and stops the process by raising."""
    command = [sys.executable, "-m", f"{__package__}.{module}", argument]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **_OWN_GROUP, **options) as process:
        try:
            while process.poll() is None:
                meanwhile()
                time.sleep(0.1)
        finally:
            if process.returncode is None:
                _ask_to_end(process)
            if sys.platform != "win32":  # what a dead child started is no longer its descendant
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
    return process.returncode


def end_with_the_runner() -> None:
    """For the child. The runner holds its input open, until it wants the child to end or is killed."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        # A probe or a kernel whose trial is cut short would be remembered as one that ends the process.
        for thread in threading.enumerate():
            if thread.name == _TRIAL_THREAD and thread.is_alive():
                thread.join(_SECONDS_TO_END)
        _kill_with_descendants(os.getpid())

    threading.Thread(target=watch, daemon=True).start()


def _ask_to_end(process: subprocess.Popen[bytes]) -> None:
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_SECONDS_TO_END)  # which closes its input
    finally:
        if process.returncode is None:
            _kill_with_descendants(process.pid)


def _kill_with_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
