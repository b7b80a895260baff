"""Each outcome goes to disk as it arrives, so that an interrupted run goes on where it stopped."""

from __future__ import annotations

import hashlib
import shutil
import threading
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from ..errors import ConformanceError
from ..results import Outcome

_VERSION = 1


class Started(msgspec.Struct, tag=True):
    at: datetime


class Listed(msgspec.Struct, tag=True):
    """The tests that one lane found in one part of a suite, with their features."""

    lane: str
    part: str
    features: dict[str, str]


class Finished(msgspec.Struct, tag=True):
    lane: str
    test: str
    outcome: Outcome


class Mended(msgspec.Struct, tag=True):
    lane: str
    test: str
    fixes: tuple[str, ...]


class Noted(msgspec.Struct, tag=True):
    lane: str
    note: str


_Record = Started | Listed | Finished | Mended | Noted


class Journal:
    def __init__(self, folder: Path, identity: object) -> None:
        """Only a run with an equal `identity` takes up this journal."""
        digest = hashlib.sha256(msgspec.json.encode([_VERSION, identity])).hexdigest()[:16]
        self.path = folder / f".unfinished-{digest}.jsonl"
        # Where a suite may leave what its other lanes need not work out again.
        self.scratch = self.path.with_suffix(".scratch")
        self.started = datetime.now(timezone.utc)
        self.listed: dict[tuple[str, str], dict[str, str]] = {}
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.mended: dict[tuple[str, str], tuple[str, ...]] = {}
        self.notes: dict[tuple[str, str], None] = {}
        self._lock = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise ConformanceError(
                f"cannot write into {folder}: {error.strerror}. Name another --out."
            ) from None
        self._replay()
        if not self.outcomes:
            shutil.rmtree(self.scratch, ignore_errors=True)
        self.add(Started(self.started))

    def add(self, record: _Record) -> None:
        with self._lock:
            try:
                # The line break comes first, to close a line that a kill cut short.
                self._file.write(b"\n" + msgspec.json.encode(record))
            except OSError as error:
                raise ConformanceError(
                    f"cannot write {self.path}: {error.strerror}. The same command goes on from here."
                ) from None
            self._take(record)

    def close(self, keep: bool) -> None:
        self._file.close()
        if not keep:
            self.path.unlink(missing_ok=True)
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _replay(self) -> None:
        for line in self.path.read_bytes().split(b"\n"):
            try:
                self._take(msgspec.json.decode(line, type=_Record))
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue  # the test of a cut line runs again

    def _take(self, record: _Record) -> None:
        match record:
            case Started():
                self.started = record.at
            case Listed():
                self.listed[record.lane, record.part] = record.features
            case Finished():
                self.outcomes[record.lane, record.test] = record.outcome
            case Mended():
                self.mended[record.lane, record.test] = record.fixes
            case Noted():
                self.notes[record.lane, record.note] = None
