"""The results that the repository keeps: a file for each run, in a folder for each kind of device."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import timezone
from pathlib import Path

from . import files, results
from .errors import ConformanceError
from .results import MODES, Kind, Result, Status


def files_in(folder: Path) -> list[Path]:
    """The results in a folder, or else those in the folders that it holds."""
    return sorted(folder.glob("*.json")) or sorted(folder.glob("*/*.json"))


def add(received: Sequence[Path], folder: Path) -> list[Path]:
    """Takes all of the files, or none. A run that was stopped gives way to its own continuation."""
    if not folder.is_dir():
        raise ConformanceError(f"there is no folder {folder}. Go to the repository, or name one with --into.")
    held = {path: results.read(path) for path in sorted(folder.glob("*/*.json"))}
    sources: dict[Path, Path] = {}
    for source in received:
        result = results.read(source)
        _check(result, source)
        place = next((path for path, other in held.items() if _is_same_run(result, other)), None)
        if place and _progress(result) <= _progress(held[place]):
            raise ConformanceError(
                f"{source} is a duplicate: {sources.get(place, place)} holds the same run. Leave it out."
            )
        place = place or _new_place(result, folder, list(held))
        held[place], sources[place] = result, source
    for place, source in sources.items():
        # The text is kept as it came, since a later release may have added fields that this one would drop.
        files.write_atomically(place, files.read_text(source, results.MAX_BYTES).encode())
    return list(sources)


def _check(result: Result, source: Path) -> None:
    device = result.device
    if device.kind is not Kind.SIMULATED and (device.profile or "(simulated)" in device.description):
        raise ConformanceError(
            f"{source} is marked as {device.kind}, but its device is simulated. Ask for the unedited file."
        )
    if not (_progress(result)[1] or result.errata or result.kernels):
        raise ConformanceError(f"{source} holds no outcome: its run stopped first. Ask for a longer run.")


def _is_same_run(one: Result, other: Result) -> bool:
    return (one.started, one.device, one.environment) == (other.started, other.device, other.environment)


def _progress(result: Result) -> tuple[bool, int]:
    statuses = [getattr(test, mode).status for test in result.tests for mode in MODES]
    return result.finished, len(statuses) - statuses.count(Status.NOT_RUN)


def _new_place(result: Result, folder: Path, taken: Sequence[Path]) -> Path:
    device, started = result.device, result.started.astimezone(timezone.utc)
    words = re.findall(r"[a-z0-9]+", f"{device.name} {device.description}".lower())
    name = f"{'-'.join(words)[:60]}-{started:%Y%m%d-%H%M%S}"
    kind = folder / device.kind.value.replace(" ", "-")
    endings = ["", *(f"-{number}" for number in range(2, len(taken) + 2))]
    return next(path for ending in endings if (path := kind / f"{name}{ending}.json") not in taken)
