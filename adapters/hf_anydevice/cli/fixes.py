"""`hf-anydevice fixes`: the fixes that are on for this machine, by the trouble that they prevent."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import hf_anydevice

from .. import _variables
from .._catalogue import catalogue, check_skipped, import_all_targets
from ..patching import FixStatus, State
from ..patching.fix import Trouble
from ._arguments import require

_WHEN_ON: dict[Trouble | None, str] = {
    "wrong results": "Wrong results with no error",
    "errors": "Errors and crashes",
    "out of memory": "Running out of memory",
    "slowness": "Slowness, or an idle device",
    "confusion": "Missing or misleading messages",
    None: "Other trouble",
}
_WHEN_OFF = {
    State.SKIPPED: "Switched off",
    State.WAITING: "Waiting for an import",
    State.NOT_NEEDED: "Not needed here",
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("fixes", help="show which fixes are on for this machine")
    parser.add_argument("--all", action="store_true", help="also show the fixes that are off, and why")
    parser.add_argument("--json", action="store_true", help="print every fix as JSON")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # a library that prints must not spoil the JSON
        _import_libraries()
    statuses = hf_anydevice.status()
    if options.json:
        print(json.dumps([dataclasses.asdict(status) for status in statuses], indent=2))
    else:
        _print(statuses, options.all)
    return int(any(status.state == State.FAILED for status in statuses))


def _print(statuses: Sequence[FixStatus], show_all: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    by_state = {state: [status for status in statuses if status.state == state] for state in State}
    prevents = {fix.name: fix.prevents for fix in catalogue()}
    on, failed = by_state[State.APPLIED], by_state[State.FAILED]
    off = [status for state in _WHEN_OFF for status in by_state[state]]

    groups = {title: [one for one in on if prevents[one.name] == kind] for kind, title in _WHEN_ON.items()}
    if show_all:
        groups |= {title: by_state[state] for state, title in _WHEN_OFF.items()}
    groups["Could not be applied"] = failed  # last, where the eye falls
    width = max(len(status.name) for status in statuses)
    for title, members in groups.items():
        if members:
            console.print(f"{title} ({len(members)})", style="bold red" if members is failed else "bold")
            console.print(_table(members, width), "")

    reasons = {status.reason for status in off}
    if not on and not failed and len(reasons) == 1:
        console.print(f"No fix is on: {reasons.pop()}. `hf-anydevice doctor` checks the set-up.")
        return
    console.print(f"{len(on)} of {len(statuses)} fixes are on, each beside the trouble that it prevents.")
    if off and not show_all:
        console.print(f"`hf-anydevice fixes --all` says why {len(off)} are off.")


def _table(statuses: Sequence[FixStatus], width: int) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(style="cyan", no_wrap=True, min_width=width)
    table.add_column(overflow="fold")
    for status in sorted(statuses, key=lambda status: status.name):
        table.add_row(Text(status.name), Text(status.reason))
    return table


def _import_libraries() -> None:
    require("torch")
    check_skipped()
    hf_anydevice.activate()
    from .. import backends

    if choice := _variables.chosen_device():
        backends.named(choice)
    if backends.current() is not None and _variables.fixes_are_on():
        import_all_targets()
