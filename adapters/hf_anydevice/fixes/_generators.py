"""The device generators' state, as one more key in the file of random states that a library writes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._messages import warn, warn_once
from ..backends import Backend

# Its value holds only what `weights_only` loads, so the file opens without this package.
KEY = "hf_anydevice"
VERSION = 1
_CONSEQUENCE = "Dropout and sampling will differ from those of an unbroken run."


def add_to_file(path: Path, backend: Backend, first_card_key: str | None = None) -> None:
    """`path` must be a file that this process has just written: it is unpickled without restriction."""
    if (states := backend.rng_states()) is None:
        warn_once(f"the {backend.name} generator's state cannot be saved. After a resume: {_CONSEQUENCE}")
        return
    saved = torch.load(path, weights_only=False)
    saved[KEY] = {"version": VERSION, "device_type": backend.device_type, "states": states}
    if first_card_key:
        saved.setdefault(first_card_key, states[0])
    unfinished = path.with_name(f"{path.name}.tmp")
    torch.save(saved, unfinished)
    unfinished.replace(path)


def restore(
    saved: Mapping[str, Any], path: Path, backend: Backend, first_card_key: str | None = None
) -> None:
    record = saved.get(KEY, {})
    if record.get("version", VERSION) > VERSION:
        warn(f"{path} was written by a newer hf-anydevice; upgrade to restore it whole. {_CONSEQUENCE}")
        return
    if record.get("device_type") == backend.device_type:
        states = record["states"]
    else:
        states = [saved[first_card_key]] if first_card_key and first_card_key in saved else []
    cards = backend.card_count()
    for card, state in enumerate(states[:cards]):
        backend.set_rng_state(state, card)
    if len(states) < cards:
        which = "generator" if cards == 1 else "generators of all cards"
        warn(f"{path} lacks the state of the {backend.name} {which}. {_CONSEQUENCE}")
