"""Each outcome goes to disk as it arrives, so that an interrupted run goes on where it stopped."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import threading
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from ..errors import ConformanceError
from ..results import NOT_RUN, Outcome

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


class Answered(msgspec.Struct, tag=True):
    device: str
    question: str
    answer: str


_Record = Started | Listed | Finished | Mended | Noted | Answered


class Journal:
    """The runner and its workers each have one on the same file, to which they only append."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Where a suite may leave what its other lanes need not work out again.
        self.scratch = path.with_suffix(".scratch")
        self.started = datetime.now(timezone.utc)
        self.listed: dict[tuple[str, str], dict[str, str]] = {}
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.mended: dict[tuple[str, str], tuple[str, ...]] = {}
        self.notes: dict[tuple[str, str], None] = {}
        self.answers: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()
        path.touch(mode=0o600)  # it holds the errors as they were raised, with the user's paths and names
        self._file, self._read = path.open("a+b", buffering=0), 0
        self.catch_up()

    @classmethod
    def begin(cls, folder: Path, identity: object) -> Journal:
        """Only a run with an equal `identity` takes up an unfinished journal."""
        digest = hashlib.sha256(msgspec.json.encode([_VERSION, identity])).hexdigest()[:16]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            journal = cls(folder / f".unfinished-{digest}.jsonl")
        except OSError as error:
            raise ConformanceError(
                f"cannot write into {folder}: {error.strerror}. Name another --out."
            ) from None
        if not journal.outcomes:
            shutil.rmtree(journal.scratch, ignore_errors=True)
        journal.add(Started(journal.started))
        return journal

    def add(self, record: _Record) -> None:
        with self._lock:
            try:
                # The first line break closes a line that a kill cut short.
                self._file.write(b"\n%b\n" % msgspec.json.encode(record))
            except OSError as error:
                raise ConformanceError(
                    f"cannot write {self.path}: {error.strerror}. The same command goes on from here."
                ) from None
            self._take(record)

    def outcome(self, lane: str, test_id: str) -> Outcome:
        """A test whose file could not be collected gets the outcome of that file."""
        for name in (test_id, test_id.partition("::")[0], test_id.partition("/")[0]):
            if outcome := self.outcomes.get((lane, name)):
                return outcome
        return NOT_RUN

    def catch_up(self) -> None:
        with self._lock:
            self._file.seek(self._read)
            *lines, unfinished = (new := self._file.read()).split(b"\n")
            self._read += len(new) - len(unfinished)
            for line in filter(None, lines):
                # The test of a cut line runs again.
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    self._take(msgspec.json.decode(line, type=_Record))

    def close(self, keep: bool) -> None:
        self._file.close()
        if not keep:
            self.path.unlink(missing_ok=True)
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _take(self, record: _Record) -> None:
        match record:
            case Started():
                self.started = record.at
            case Listed():
                earlier = self.listed.get((record.lane, record.part), {})  # another shard's
                self.listed[record.lane, record.part] = earlier | record.features
            case Finished():
                self.outcomes[record.lane, record.test] = record.outcome
            case Mended():
                self.mended[record.lane, record.test] = record.fixes
            case Noted():
                self.notes[record.lane, record.note] = None
            case Answered():
                self.answers[record.device, record.question] = record.answer
