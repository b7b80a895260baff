"""Makes a text fit to paste in public."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re

_ANYONES_HOME = re.compile(r"""(?:[A-Za-z]:)?[/\\]+(?:home|Users)[/\\]+[^/\\\s'":]+""")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def scrub(text: str) -> str:
    """Without the home folder, the user's and the host's name, and whatever a terminal would act on."""
    text = "".join(letter if letter.isprintable() else " " for letter in _COLOUR_CODE.sub("", text))
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111  (Path.home raises for a user without one)
    if len(home) > 1:
        # The second spelling is how an error message quotes a Windows path.
        for spelling in (os.path.realpath(home), home.replace("\\", "\\\\"), home):
            text = re.sub(rf"{re.escape(spelling)}(?![\w-])", "~", text)
    text = _ANYONES_HOME.sub("~", text)
    for name, stand_in in sorted(_private_names().items(), key=lambda entry: -len(entry[0])):
        # A name of one or two letters is also a word, so it is hidden only as part of a path or an address.
        before = r"(?<![^\W_])" if len(name) > 2 else r"(?<=[/\\@])"
        text = re.sub(rf"{before}{re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def _private_names() -> dict[str, str]:
    host = platform.node()
    names = {host: "<host>", host.partition(".")[0]: "<host>", os.environ.get("SUDO_USER", ""): "<user>"}
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    names.pop("", None)
    return names
