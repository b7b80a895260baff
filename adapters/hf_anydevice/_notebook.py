"""The IPython shell that runs this program, if one does. IPython is never imported for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def listen(event: str, callback: Callable[[Any], None]) -> Callable[[], None]:
    """Has the shell call back at this event, such as `pre_run_cell`. Returns the way to end that."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return lambda: None
    shell.events.register(event, callback)
    return lambda: shell.events.unregister(event, callback)
