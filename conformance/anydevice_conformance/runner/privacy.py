"""Takes out of a text what would identify the user or the machine."""

from __future__ import annotations

import contextlib
import functools
import getpass
import re
import socket
import sys
import tempfile
from pathlib import Path

import hf_anydevice

_MAX_MESSAGE = 3000
_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s@]+(?=@)")
# pytest shortens these to relative paths, which none of the known folders would match.
_INSTALLED = re.compile(r"""(?<![^\s"'(])[^\s"'(]*[/\\]site-packages\b""")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def scrub(text: str) -> str:
    text = _SECRETS.sub("<secret>", _COLOURS.sub("", text))
    for pattern, placeholder in _replacements():
        text = pattern.sub(placeholder, text)
    text = _INSTALLED.sub("<site-packages>", text)
    # Only now: cutting first could leave half a name.
    if len(text) > _MAX_MESSAGE:
        text = f"{text[: _MAX_MESSAGE // 2]}\n[…]\n{text[-_MAX_MESSAGE // 2 :]}"
    return text


@functools.cache
def _replacements() -> list[tuple[re.Pattern[str], str]]:
    folders = {
        Path.cwd(): "<cwd>",
        Path(__file__).parents[1]: "<conformance>",
        Path(hf_anydevice.__file__).parent: "<hf_anydevice>",
        Path(sys.base_prefix): "<python>",
        Path(sys.prefix): "<python>",
        Path(tempfile.gettempdir()): "<tmp>",
        Path.home(): "~",
    }
    paths = {
        str(spelling): placeholder
        for folder, placeholder in folders.items()
        for spelling in (folder, folder.resolve())
        if spelling != spelling.parent
    }
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return [
        (re.compile(rf"(?<![A-Za-z0-9<]){re.escape(text)}(?![A-Za-z0-9])", re.IGNORECASE), group[text])
        for group in (paths, names)
        for text in sorted(filter(None, group), key=len, reverse=True)
    ]
