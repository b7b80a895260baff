"""`python -m hf_anydevice`, for when the command is not on the PATH."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `-m` puts the current folder first, where a file of the user's could hide a library from the command.
    if Path(sys.path[0]) == Path.cwd():
        del sys.path[0]

    from .cli import main

    raise SystemExit(main())
