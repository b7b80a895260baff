"""Takes out of a text what would identify the user, the machine or its network."""

from __future__ import annotations

import contextlib
import getpass
import re
import socket
import sys
import tempfile
from pathlib import Path

import hf_anydevice

_MAX_MESSAGE = 3000
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_PUBLIC_HOST = r"([\w-]+\.)*(huggingface\.co|github\.com|pytorch\.org|pypi\.org|python\.org)(?![\w.-])"
_BEFORE_NAMES = {
    r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s@]+(?=@)": "<secret>",
    r"(?<![\w.+-])[\w.+-]+@[\w-]+(\.[\w-]+)*\.[a-z]{2,}\b(?![(\[])": "<address>",
    rf"(?:(?<=://)|(?<=<secret>@)|(?<=host='))(?!{_PUBLIC_HOST})[\w.-]+": "<host>",
    r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\w|\.\d)": "<host>",
}
_AFTER_NAMES = {
    # pytest shortens these to relative paths, which none of the known folders would match.
    r"""(?<![^\s"'(])[^\s"'(]*[/\\]site-packages\b""": "<site-packages>",
    # Any other folder may be named after a project or an employer. In quotes, it may have spaces.
    r"""(?<=["'])(~|<cwd>|[A-Z]:)?[/\\][^"'\n]+(?=[/\\])""": "<folder>",
    r"""(?<![^\s"'(=])(~|<cwd>|(\.\./)*\.\.|[A-Z]:)?([/\\][^\s/\\"']+)+(?=[/\\])""": "<folder>",
}


class Scrubber:
    """Made in the runner, whose folders are the user's: a worker has others."""

    def __init__(self) -> None:
        rules = _BEFORE_NAMES | _names() | _AFTER_NAMES
        self._rules = [(re.compile(pattern), placeholder) for pattern, placeholder in rules.items()]

    def __call__(self, text: str) -> str:
        text = _COLOURS.sub("", text)
        for pattern, placeholder in self._rules:
            text = pattern.sub(placeholder, text)
        # Only now: cutting first could leave half a name.
        if len(text) > _MAX_MESSAGE:
            text = f"{text[: _MAX_MESSAGE // 2]}\n[…]\n{text[-_MAX_MESSAGE // 2 :]}"
        return text


def _names() -> dict[str, str]:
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
    return {
        rf"(?i)(?<![A-Za-z0-9<]){re.escape(text)}(?![A-Za-z0-9])": group[text]
        for group in (paths, names)
        for text in sorted(filter(None, group), key=len, reverse=True)
    }
