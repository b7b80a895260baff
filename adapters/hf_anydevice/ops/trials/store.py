"""Keeps verdicts in the user's cache folder. If that fails in any way, the trials only run again."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import filelock
import platformdirs

from .machine import Machine

_FORMAT = 1
_LONGEST_WAIT_S = 60
_Verdict = TypeVar("_Verdict", bound=enum.Enum)


class Store(Generic[_Verdict]):
    """One file in the folder `subject` for each machine, and each edition of what is tried."""

    def __init__(self, subject: str, kind: type[_Verdict], machine: Machine, edition: str) -> None:
        self._kind = kind
        self._heading = {"format": _FORMAT, "machine": machine._asdict(), "probes": edition}
        name = hashlib.sha256(json.dumps(self._heading).encode()).hexdigest()[:24]
        self.path = platformdirs.user_cache_path("hf-anydevice") / subject / f"{name}.json"

    def read(self) -> dict[str, _Verdict]:
        try:
            heading, verdicts = parse(self.path.read_text(encoding="utf-8"), self._kind)
        except (OSError, ValueError):
            return {}
        return verdicts if heading == self._heading else {}

    def write(self, verdicts: Mapping[str, _Verdict]) -> None:
        """Call it within `locked`. A reader sees the old file or the new one, and never a part."""
        draft = self.path.with_suffix(".draft")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(self._heading | {"verdicts": verdicts}, indent=1), encoding="utf-8")
            draft.replace(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of processes that start together, one tries while the others wait for its verdicts."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # the latter on some network drives
                self.path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), _LONGEST_WAIT_S))
            yield


def parse(text: str, kind: type[_Verdict]) -> tuple[dict[str, object], dict[str, _Verdict]]:
    """What the file is about, and its verdicts. Raises ValueError for a damaged one."""
    content = json.loads(text)
    if not (isinstance(content, dict) and isinstance(verdicts := content.pop("verdicts", None), dict)):
        raise ValueError("this is no file of verdicts")
    return content, {name: kind(word) for name, word in verdicts.items()}


@functools.cache
def edition_of(folder: Path) -> str:
    """Changes with any source file in it, so that nobody has to remember to count it up."""
    sources = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
