"""The `hf-anydevice` command. Each subcommand is a module with `add_to(commands)`."""

from __future__ import annotations

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

from .. import __version__
from .._messages import UsageError, was_said


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 if a problem was found, 2 for a wrong call."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # on Windows, a pipe or a file gets a small code page
    parser = argparse.ArgumentParser(
        prog="hf-anydevice",
        description="Makes transformers and accelerate right on devices other than NVIDIA's.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    arguments = sys.argv[1:] if arguments is None else arguments
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    for name in set(arguments[:1]).intersection(names) or names:  # one command pays for no other's imports
        importlib.import_module(f"{__name__}.{name}").add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return options.handler(options)
    except UsageError as error:
        if not was_said(str(error)):  # importing torch may already have reported a wrong variable
            print(f"hf-anydevice: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
