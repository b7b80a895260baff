"""What the profiler and the verifier share: both watch a script from inside, and report when it ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._variables import VERIFIER_REQUEST


def process_name(command_process: int) -> str:
    """The script's own process has no name. It replaces the command's, unless it is being verified."""
    if command_process == (os.getppid() if VERIFIER_REQUEST in os.environ else os.getpid()):
        return ""
    return f"rank{os.environ['RANK']}" if "RANK" in os.environ else f"pid{os.getpid()}"


def should_report(process: str, is_idle: bool) -> bool:
    """An idle launcher or child process stays silent, so that it does not bury the workers' reports."""
    has_started_workers = any(
        name in sys.modules for name in ("torch.distributed.launcher", "multiprocessing.popen_spawn_posix")
    )
    return not (is_idle and (process or has_started_workers))


def hide_from_compiler(handler: Callable[..., Any]) -> None:
    """Between two graphs, torch.compile would try to compile a mode's handler, once for each operator."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(handler.__code__, frames._FrameExecStrategy(skip, skip))
