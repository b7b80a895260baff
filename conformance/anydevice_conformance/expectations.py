"""Known failures: a TOML file for each backend, in which every entry gives its reason."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from . import files
from .errors import ConformanceError
from .results import Device, Environment, Kind, KnownFailure

_SHIPPED = Path(__file__).with_name("known_failures")
_MAX_BYTES = 4 * 2**20


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    reason: Annotated[str, msgspec.Meta(pattern=r"\S")]
    tests: Annotated[list[str], msgspec.Meta(min_length=1)]
    applies: bool = True
    kind: Kind | None = None
    packages: dict[str, str] = {}

    def holds_for(self, device: Device, environment: Environment) -> bool:
        installed = environment.packages
        in_range = [
            SpecifierSet(versions).contains(installed.get(name, "0"), prereleases=True)
            for name, versions in self.packages.items()
        ]
        return self.kind in (None, device.kind) and all(in_range)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int = 1
    failure: list[_Entry] = []


class Expectations:
    """The shipped list for this backend, after the user's own."""

    def __init__(self, device: Device, environment: Environment, own_file: Path | None = None) -> None:
        shipped = _SHIPPED / f"{device.backend}.toml"
        self._patterns: list[tuple[re.Pattern[str], KnownFailure]] = []
        for path in filter(None, [own_file, shipped if shipped.exists() else None]):
            try:
                entries = [entry for entry in _read(path) if entry.holds_for(device, environment)]
            except InvalidSpecifier as error:
                raise ConformanceError(f'{path}: {error}. Write a range as pip does: ">=4.46,<5".') from None
            self._patterns += [
                (_pattern(e.tests), KnownFailure(e.reason.strip(), e.applies)) for e in entries
            ]

    def of(self, test_id: str) -> KnownFailure | None:
        return next((known for pattern, known in self._patterns if pattern.fullmatch(test_id)), None)


def shipped_reasons() -> set[str]:
    return {entry.reason.strip() for path in _SHIPPED.glob("*.toml") for entry in _read(path)}


def _pattern(ids: list[str]) -> re.Pattern[str]:
    """Only `*` is special: ids are full of brackets, which fnmatch would take for sets."""
    return re.compile("|".join(".*".join(map(re.escape, test_id.strip().split("*"))) for test_id in ids))


def _read(path: Path) -> list[_Entry]:
    try:
        content = msgspec.toml.decode(files.read_text(path, _MAX_BYTES), type=_File)
    except msgspec.DecodeError as error:
        raise ConformanceError(f"{path}: {error}. Each [[failure]] needs a `reason` and `tests`.") from None
    if content.version != 1:
        raise ConformanceError(
            f"{path} has format version {content.version}, and this release reads 1. Upgrade hf-anydevice."
        )
    return content.failure
