"""`hf-anydevice doctor`: checks this machine's set-up, and says what to type if it is wrong."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap
from typing import Any

from rich.console import Console
from rich.text import Text

from .._messages import UsageError
from ..diagnose._simulation import is_simulated
from ..diagnose.doctor import Machine, Report, examine

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "bold red"}
_SECONDS, _MOST_SECONDS = 60, 3600
# The first import on a simulated device compiles the simulator.
_SECONDS_IF_SIMULATED = 600


def add_to(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check this machine's set-up, and say what to type")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"how long each step of trying the device may take (default: {_SECONDS})",
    )
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    seconds = options.timeout
    if seconds is None:
        seconds = _SECONDS_IF_SIMULATED if is_simulated() else _SECONDS
    if not 0 < seconds <= _MOST_SECONDS:
        raise UsageError(f"--timeout takes seconds above 0 and up to {_MOST_SECONDS}, not {seconds:g}.")
    with Console(stderr=True).status("Trying torch and the device", spinner="line"):
        report = examine(Machine.this(), seconds)
    if options.json:
        document = {"format": 1, "ok": not report.problem_count, **dataclasses.asdict(report)}
        print(json.dumps(document, indent=2))
    else:
        _print(report)
    return int(report.problem_count > 0)


def _print(report: Report) -> None:
    # A command is never wrapped, so that it can be copied whole.
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    width = max(map(len, report.facts))
    for name, value in report.facts.items():
        console.print(Text.assemble((name.ljust(width), "dim"), "  ", value))
    console.print()
    indent = " " * 9
    room = max(40, console.width - len(indent))
    for finding in report.findings:
        lines = textwrap.wrap(finding.message, room, break_long_words=False, break_on_hyphens=False)
        label = finding.level.ljust(len(indent))
        console.print(Text.assemble((label, _COLOURS[finding.level]), f"\n{indent}".join(lines)))
        for command in finding.commands:
            console.print(f"{indent}  {command}", style="cyan")
    count = report.problem_count
    console.print(f"\n{count or 'No'} problem{'' if count == 1 else 's'} found.", style="bold")
