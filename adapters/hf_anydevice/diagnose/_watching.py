"""What the profiler and the verifier share: both watch a script from inside, and report when it ends."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import psutil
import torch

from .._variables import VERIFIER_REQUEST

_STARTING_WORKERS = (
    "torch.distributed.launcher",
    "multiprocessing.popen_spawn_posix",
    "multiprocessing.popen_spawn_win32",
)


def process_name(command_process: int) -> str:
    """The script's own process has no name. It replaces the command's where it can, or else is its child."""
    is_child = VERIFIER_REQUEST in os.environ or sys.platform == "win32"
    if command_process == (_starter() if is_child else os.getpid()):
        return ""
    return f"rank{os.environ['RANK']}" if "RANK" in os.environ else f"pid{os.getpid()}"


def _starter() -> int:
    """On Windows, the python.exe of a virtual environment is a launcher, which stands in between."""
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(os.getppid()).ppid()
    return os.getppid()


def should_report(process: str, is_idle: bool) -> bool:
    """An idle launcher or child process stays silent, so that it does not bury the workers' reports."""
    has_started_workers = any(name in sys.modules for name in _STARTING_WORKERS)
    return not (is_idle and (process or has_started_workers))


def hide_from_compiler(handler: Callable[..., Any]) -> None:
    """Between two graphs, torch.compile would try to compile a mode's handler, once for each operator."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(handler.__code__, frames._FrameExecStrategy(skip, skip))
