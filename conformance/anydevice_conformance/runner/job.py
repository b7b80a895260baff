"""Runs some tests of a suite in a pytest process, which is started again until they are all done.

pytest-xdist would restart it too, but learns of a crash from a pipe, which a forked child keeps open.
"""

from __future__ import annotations

import pickle
import re
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import ConformanceError
from ..results import Outcome, Status
from . import children
from .catalogue import Part
from .journal import Finished, Journal, Mended

# A file that names the test in hand, or the suite during collection. The worker removes it when done.
IN_HAND = "in-hand"
_LOG_TAIL_BYTES = 20_000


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


def _attempt(
    job: Job, variables: Mapping[str, str], meanwhile: Callable[[], None]
) -> tuple[str, Outcome] | None:
    """Return the test in which the process died, with its outcome, or None if it finished."""
    # Tests write into their working and temporary folders, and a crash cleans up neither.
    with tempfile.TemporaryDirectory(prefix="conf-", ignore_cleanup_errors=True) as folder:
        in_hand, log = Path(folder, IN_HAND), Path(folder, "log")
        in_hand.write_text(job.part.suite, encoding="utf-8")
        Path(folder, "job").write_bytes(pickle.dumps(job))
        with log.open("ab") as output:
            options = {"env": {**variables, "TMPDIR": folder}, "cwd": folder}
            exit_status = children.run("worker", "job", meanwhile, stdout=output, stderr=output, **options)
        if not in_hand.exists():
            return None
        seconds = round(time.time() - in_hand.stat().st_mtime, 3)
        status, message = _last_words(log, exit_status, seconds)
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
