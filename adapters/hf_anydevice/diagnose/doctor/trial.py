"""The trial: a child process tries torch and the device, so that a crash or a hang can be reported."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from typing import IO, Any

from .machine import Machine

# Starts each line that the child means for us: libraries print to the same stream.
MARK = "hf-anydevice-trial:"
IMPORT, DEVICE, COMPUTE, FIXES = "importing torch", "opening the device", "computing", "applying the fixes"
KERNELS, LADDER = "probing for errata", "trying the kernels for packed weights"

_SECONDS_TO_STOP = 10
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.trial_steps import main; main()"
# The trial leaves no driver's cache behind, stays off the network, and sees the device under its own name.
_VARIABLES = {
    "HF_ANYDEVICE_REDIRECT": "0",
    "HF_HUB_OFFLINE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "PYTHONIOENCODING": "utf-8",
    "TORCHVULKAN_PIPELINE_CACHE": "0",
}


@dataclass
class Trial:
    """What the child reported before it ended. Empty if there was no torch to try."""

    # What went wrong, by step. Only one step can have ended the process: `last_step`.
    failures: dict[str, str] = field(default_factory=dict)
    last_step: str = ""
    timed_out: bool = False
    hook_ran: bool = True
    # The version of each library that is outside the releases under test.
    untested: dict[str, str] = field(default_factory=dict)
    backend: str = ""
    # Why HF_ANYDEVICE_DEVICE was not honoured.
    refusal: str = ""
    device: str = ""
    device_name: str = ""
    # For ROCm: each visible card's target as the runtime sees it, and the targets that torch has code for.
    targets: list[str] = field(default_factory=list)
    built_targets: list[str] = field(default_factory=list)
    # By dtype: the largest error of a matrix product, as a share of the largest entry.
    errors: dict[str, float] = field(default_factory=dict)
    # How many errata the table has for this kind of device; the state of each that this one has; and those
    # among them that the user has switched off.
    errata_count: int = 0
    errata: dict[str, str] = field(default_factory=dict)
    errata_off: list[str] = field(default_factory=list)
    # The language of our kernels here, and for each packed format its "rung" and the trials' "verdicts".
    kernel_language: str = ""
    kernels: dict[str, dict[str, Any]] = field(default_factory=dict)
    fixes: list[dict[str, str]] = field(default_factory=list)

    @property
    def reached_device(self) -> bool:
        """Whether something other than the CPU has computed. Then its driver must be in order."""
        return self.device not in ("", "cpu") and bool(self.errors) and COMPUTE not in self.failures


def run_trial(machine: Machine, seconds_per_step: float) -> Trial:
    trial = Trial(last_step=IMPORT)
    reports: queue.Queue[dict[str, Any] | None] = queue.Queue()
    with tempfile.TemporaryFile() as complaints:
        child = subprocess.Popen(
            [sys.executable, "-c", _START, *machine.search_path],
            env={**os.environ, **_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=complaints,
        )
        threading.Thread(target=_listen, args=(child.stdout, reports), daemon=True).start()
        try:
            while trial.last_step and (report := reports.get(timeout=seconds_per_step)) is not None:
                vars(trial).update(report)
            status = child.wait(seconds_per_step)
            if trial.last_step:
                trial.failures[trial.last_step] = _describe_end(status, complaints)
        except (queue.Empty, subprocess.TimeoutExpired):
            trial.timed_out = True
            trial.failures[trial.last_step] = f"no answer within {seconds_per_step:g} s"
        except KeyboardInterrupt:
            # The child has heard it too. If its trial of a kernel were cut short, the kernel would be blamed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_STOP)
            raise
        finally:
            child.kill()  # we do not wait, because a process that is stuck in a GPU driver does not die
    return trial


def _listen(stream: IO[bytes], reports: queue.Queue[dict[str, Any] | None]) -> None:
    with stream:
        for line in stream:
            if report := line.decode(errors="replace").partition(MARK)[2]:
                reports.put(json.loads(report))
    reports.put(None)


def _describe_end(status: int, complaints: IO[bytes]) -> str:
    complaints.seek(max(0, complaints.seek(0, os.SEEK_END) - 2000))
    last_words = complaints.read().decode(errors="replace").strip().splitlines()[-1:]
    ending = f"the process ended with status {status}"
    if status < 0:
        ending = f"the process died of signal {-status} ({signal.strsignal(-status)})"
    return ": ".join([ending, *last_words])
