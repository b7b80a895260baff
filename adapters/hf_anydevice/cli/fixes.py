"""`hf-anydevice fixes`: what each fix does on this machine."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import hf_anydevice

from .. import _variables
from .._catalogue import check_skipped, import_all_targets
from ._arguments import require

_COLOURS = {"applied": "green", "failed": "red", "not needed": "dim"}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("fixes", help="show which fixes this machine needs, and why")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # a library that prints must not spoil the JSON
        _import_libraries()
    statuses = hf_anydevice.status()
    if options.json:
        print(json.dumps([dataclasses.asdict(status) for status in statuses], indent=2))
    else:
        table = Table("Fix", "State", "Why", box=None)
        table.columns[0].no_wrap = table.columns[1].no_wrap = True
        for status in statuses:
            table.add_row(
                status.name, Text(status.state, _COLOURS.get(status.state, "")), Text(status.reason)
            )
        Console().print(table)
    return int(any(status.state == "failed" for status in statuses))


def _import_libraries() -> None:
    require("torch")
    check_skipped()
    hf_anydevice.activate()
    from .. import backends

    if choice := _variables.chosen_device():
        backends.named(choice)
    if backends.current() is not None and _variables.fixes_are_on():
        import_all_targets()
