"""Runs some tests of a suite in a pytest process, which is started again until they are all done.

pytest-xdist would restart it too, but learns of a crash from a pipe, which a forked child keeps open.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..errors import ConformanceError
from ..results import Outcome, Status
from .catalogue import Part
from .journal import Finished, Journal, Mended

# A file that names the test in hand, or the suite during collection. The worker removes it when done.
IN_HAND = "in-hand"
_LOG_TAIL_BYTES = 20_000
# Ctrl-C is for the runner, and must not be taken for a crash. A group is better than a session, where
# Linux would forget that the run was started with `nice`.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)
if sys.platform == "win32":  # which ignores both
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


@dataclass(frozen=True)
class Job:
    lane: str
    part: Part
    journal: Path
    timeout: float
    shard: int = 0
    shards: int = 1
    # If any are named, these tests are repeated to find the fix that mends each, and no other runs.
    mended: tuple[str, ...] = ()


def finish(job: Job, variables: Mapping[str, str], journal: Journal, meanwhile: Callable[[], None]) -> None:
    """A crash or a hang costs one test. `meanwhile` is called often, and stops the job by raising."""
    while ended := _attempt(job, variables, meanwhile):
        test, outcome = ended
        journal.catch_up()
        if job.mended and (job.lane, test) not in journal.mended:
            journal.add(Mended(job.lane, test, ()))
        elif not job.mended and (job.lane, test) not in journal.outcomes:
            journal.add(Finished(job.lane, test, outcome))
        if test == job.part.suite:
            return


def end_with_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _attempt(
    job: Job, variables: Mapping[str, str], meanwhile: Callable[[], None]
) -> tuple[str, Outcome] | None:
    """Return the test in which the process died, with its outcome, or None if it finished."""
    # Tests write into their working and temporary folders, and a crash cleans up neither.
    with tempfile.TemporaryDirectory(prefix="conf-", ignore_cleanup_errors=True) as folder:
        in_hand, log = Path(folder, IN_HAND), Path(folder, "log")
        in_hand.write_text(job.part.suite, encoding="utf-8")
        Path(folder, "job").write_bytes(pickle.dumps(job))
        with (
            log.open("ab") as output,
            subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", "job"],
                env={**variables, "TMPDIR": folder},
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                **_OWN_GROUP,
            ) as process,
        ):
            try:
                while process.poll() is None:
                    meanwhile()
                    time.sleep(0.1)
            finally:
                if process.returncode is None:
                    end_with_descendants(process.pid)
                if sys.platform != "win32":  # what a dead worker started is no longer its descendant
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
        if not in_hand.exists():
            return None
        seconds = round(time.time() - in_hand.stat().st_mtime, 3)
        status, message = _last_words(log, process.returncode, seconds)
        return in_hand.read_text(encoding="utf-8"), Outcome(status, message, seconds)


def _last_words(log: Path, status: int, seconds: float) -> tuple[Status, str]:
    with log.open("rb") as file:
        if file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES)):
            file.readline()
        words = file.read().decode(errors="replace").strip()
    if refusal := re.search(r"^ERROR: (Wrong expression passed to '-k'.*)", words, re.MULTILINE):
        raise ConformanceError(f"{refusal[1]}. -k takes words joined by `and`, `or` and `not`.")
    if re.search(r"Timeout \([\d:.]+\)!$", words, re.MULTILINE):
        return Status.TIMEOUT, f"No result after {seconds:.0f} s.\n\n{words}"
    if status < 0:
        return (
            Status.CRASH,
            f"The process was ended by signal {-status} ({signal.strsignal(-status)}).\n\n{words}",
        )
    return Status.CRASH, f"The process exited with status {status}.\n\n{words}"
