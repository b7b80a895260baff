"""Says why a script is slow on its device. `run --profile` asks for it; nothing here is public API."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

__all__ = ["VARIABLE", "Request", "start"]

# Carries the request to the script's interpreter, and on to its children.
VARIABLE = "_HF_ANYDEVICE_PROFILE"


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

    Session(Request(*json.loads(os.environ[VARIABLE]))).start_until_exit()
