"""Says why a script is slow on its device. `run --profile` asks for it; nothing here is public API."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from ..._variables import PROFILER_REQUEST

__all__ = ["Request", "start"]


class Request(NamedTuple):
    command_process: int
    report_path: str | None
    trace_path: str | None

    def dumps(self) -> str:
        return json.dumps(self)


_has_started = False


def start() -> None:
    """Watch this thread from now until the process ends. Call it once torch is imported."""
    global _has_started
    if _has_started:
        return
    _has_started = True
    from ._session import Session

    Session(Request(*json.loads(os.environ[PROFILER_REQUEST]))).start_until_exit()
