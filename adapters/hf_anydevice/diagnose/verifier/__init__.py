"""Finds kernels that return wrong numbers, by repeating a script's own calls on the CPU."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from ..._variables import VERIFIER_REQUEST

__all__ = ["Request", "start"]


class Request(NamedTuple):
    command_process: int
    # Where the scripts that show a fault are written.
    folder: str
    keep_data: bool
    # The file that a process makes to tell the command of a fault.
    fault_mark: str

    def dumps(self) -> str:
        return json.dumps(self)


_has_started = False


def start() -> None:
    """Verify from now until the process ends. Call it once torch is imported."""
    global _has_started
    if _has_started:
        return
    _has_started = True
    from .session import verify_until_exit

    verify_until_exit(Request(*json.loads(os.environ[VERIFIER_REQUEST])))
