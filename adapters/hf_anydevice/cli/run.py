"""`hf-anydevice run`: runs CUDA-only code on this machine's device, and can profile or verify it."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._messages import UsageError
from .._variables import PROFILER_REQUEST, VERIFIER_REQUEST


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run code written for NVIDIA on this machine's device",
        usage="%(prog)s [--profile] [--json FILE] [--trace FILE] [--verify] [--keep-data] "
        "(SCRIPT | -m MODULE) [ARG ...]",
        description="Runs a script as `python` would, with its CUDA calls sent to this machine's device.",
        allow_abbrev=False,  # or an argument of the script could be taken for the start of one of these
    )
    parser.add_argument("--profile", action="store_true", help="end with a report on what made it slow")
    parser.add_argument("--json", metavar="FILE", type=Path, help="profile, and write the report as JSON too")
    parser.add_argument("--trace", metavar="FILE", type=Path, help="profile, and write a trace for Perfetto")
    parser.add_argument("--verify", action="store_true", help="check the device's kernels against the CPU")
    parser.add_argument("--keep-data", action="store_true", help="verify, and save a wrong call's inputs")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its arguments")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise UsageError(
            "name a script or a module to run: `hf-anydevice run train.py`, or `… run -m train`."
        )
    if not options.is_module:
        _check_script(program[0])
    environment = {**os.environ, "HF_ANYDEVICE_REDIRECT": "1"}
    if options.profile or options.json or options.trace:
        report, trace = (_output(path, Path(program[0])) for path in (options.json, options.trace))
        if report and report == trace:
            raise UsageError("--json and --trace name the same file. Give each its own.")
        environment[PROFILER_REQUEST] = json.dumps([os.getpid(), report, trace])

    command = [sys.executable, "-m" if options.is_module else "--", *program]
    if options.verify or options.keep_data:
        return _verify(command, environment, options.keep_data)
    if os.name == "posix":  # the interpreter takes this one's place: signals and stdin are Python's own
        os.execve(sys.executable, command, environment)
    return _wait_for(command, environment)


def _verify(command: list[str], environment: dict[str, str], keep_data: bool) -> int:
    """A process of the script that finds a fault goes on. This one sets the exit status at the end."""
    with tempfile.TemporaryDirectory(prefix="hf-anydevice-") as folder:
        fault_mark = Path(folder, "fault")
        request = json.dumps([os.getpid(), str(Path.cwd()), keep_data, str(fault_mark)])
        status = _wait_for(command, {**environment, VERIFIER_REQUEST: request})
        return status or int(fault_mark.exists())


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment, close_fds=False) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to the child as well
        for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda number, _: child.send_signal(number))
        status = child.wait()
    return status if status >= 0 else 128 - status  # as a shell reports a signal


def _check_script(script: str) -> None:
    if script == "-" or Path(script).exists():
        return
    launchers = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}
    if script in launchers:
        advice = f"For this launcher, use `hf-anydevice run -m {launchers[script]} …`."
    elif script.startswith("python"):
        advice = f"Leave out `{script}`: `hf-anydevice run train.py`."
    else:
        advice = (
            "For a module use -m; for another program, set HF_ANYDEVICE_REDIRECT=1 and start it as usual."
        )
    raise UsageError(f"there is no script {script!r}. {advice}")


def _output(path: Path | None, script: Path) -> str | None:
    """Refuse now what would otherwise fail at the end of a long run."""
    if path is None:
        return None
    path = path.expanduser().resolve()  # the script may change its folder
    if path.suffix.lower() == ".py" or path == script.resolve():
        raise UsageError(
            f"the profile would overwrite {path}. Name a file for it first, such as profile.json."
        )
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise UsageError(
            f"cannot write the file {path}. Name one in a folder that exists and is yours to write."
        )
    return str(path)
