"""Keeps verdicts in the user's cache folder. If that fails in any way, the probes only run again."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import platformdirs

from .machine import Machine

_FORMAT = 1
_LONGEST_WAIT_S = 60


class Verdict(str, enum.Enum):
    """What a probe found."""

    ABSENT = "absent"
    WORKED_ROUND = "worked-round"
    # The way round is wrong too.
    ON_CPU = "on-cpu"
    # The device cannot run the probe, for want of a dtype or an operator.
    UNTRIED = "untried"
    # Written before a probe runs, and so left behind by one that ends the process.
    FATAL = "fatal"


class Store:
    """One file for each machine and each edition of the table."""

    def __init__(self, machine: Machine) -> None:
        self._heading = {"format": _FORMAT, "machine": machine._asdict(), "probes": _edition()}
        name = hashlib.sha256(json.dumps(self._heading).encode()).hexdigest()[:24]
        self._path = platformdirs.user_cache_path("hf-anydevice") / "errata" / f"{name}.json"

    def read(self) -> dict[str, Verdict]:
        try:
            heading, verdicts = parse(self._path.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return {}
        return verdicts if heading == self._heading else {}

    def write(self, verdicts: Mapping[str, Verdict]) -> None:
        """Call it within `locked`. A reader sees the old file or the new one, and never a part."""
        draft = self._path.with_suffix(".draft")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(self._heading | {"verdicts": verdicts}, indent=1), encoding="utf-8")
            draft.replace(self._path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of processes that start together, one probes while the others wait for its verdicts."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # the latter on some network drives
                self._path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(self._path.with_suffix(".lock"), _LONGEST_WAIT_S))
            yield


def parse(text: str) -> tuple[dict[str, object], dict[str, Verdict]]:
    """What the file is about, and its verdicts. Raises ValueError for a damaged one."""
    content = json.loads(text)
    if not (isinstance(content, dict) and isinstance(verdicts := content.pop("verdicts", None), dict)):
        raise ValueError("this is no file of verdicts")
    return content, {name: Verdict(word) for name, word in verdicts.items()}


@functools.cache
def _edition() -> str:
    """Changes with any probe or way round, so that nobody has to remember to count it up."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
