"""The `hf-anydevice` command. Each subcommand is a module with `add_to(commands)`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .._messages import UsageError
from . import fixes

_COMMANDS = (fixes,)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 if a problem was found, 2 for a wrong call."""
    parser = argparse.ArgumentParser(
        prog="hf-anydevice", description="Makes transformers and accelerate right on devices other than NVIDIA's."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return options.handler(options)
    except UsageError as error:
        print(f"hf-anydevice: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
