"""`hf-anydevice patches`: the source patches for upstream, and local branches made from them."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._patches.branches import descriptions_folder, make_branches
from .._patches.catalogue import series
from .._patches.checkout import Checkout

_TROUBLE = ("conflict", "failed")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("patches", help="offer the fixes as source patches for the libraries")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="show each patch with its fix and state")
    listing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    listing.set_defaults(handler=_list)
    branching = actions.add_parser("branch", help="make a local branch and a PR description for each patch")
    branching.add_argument("checkout", type=Path, metavar="CHECKOUT", help="a git clone of the library")
    branching.set_defaults(handler=_branch)


def _list(options: argparse.Namespace) -> int:
    if options.json:
        fields = ("library", "base", "name", "subject", "fix", "fix_remains", "is_silent", "bug", "state")
        rows = [{field: getattr(patch, field) for field in fields} for patch in series()]
        print(json.dumps(rows, indent=2))
        return 0
    table = Table("Fix", "State", "Patch", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    table.columns[1].overflow = "fold"
    for base, patches in itertools.groupby(series(), key=lambda patch: patch.base):
        table.add_row(Text(base, "bold"))
        for patch in patches:
            notes = " (silent fault)" * patch.is_silent + " (the fix stays)" * bool(patch.fix_remains)
            table.add_row(f"  {patch.fix}", Text(patch.state), Text.assemble(patch.subject, (notes, "dim")))
    Console().print(table)
    return 0


def _branch(options: argparse.Namespace) -> int:
    checkout = Checkout(options.checkout)
    patches = series(checkout.library)
    troubled = 0
    for result in make_branches(checkout, patches):
        troubled += result.outcome in _TROUBLE
        print(f"{result.outcome:14} {result.patch.branch}{result.detail and f': {result.detail}'}")
    if troubled:
        print(f"\nNot applied: {troubled} of {len(patches)}. Nothing of them was left behind.")
    if (folder := descriptions_folder(checkout)).is_dir():
        print(f"\nThe PR descriptions are in {folder}. Nothing was pushed.")
        print("These patches are model-written. Read the top of a description before you send one.")
    return int(troubled > 0)
