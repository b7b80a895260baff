"""Backends that other packages add through an entry point."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points

from .._messages import warn_once
from . import _slot
from .base import Backend

_GROUP = "hf_anydevice.backends"

# None for one that failed: it is reported, and not tried again.
_loaded: dict[EntryPoint, Backend | None] = {}


def backends() -> list[Backend]:
    for entry in _entries():
        if entry not in _loaded:
            _load(entry)
    return [backend for entry in _entries() if (backend := _loaded.get(entry)) is not None]


def are_all_tried() -> bool:
    return len(_loaded) == len(_entries())


@functools.cache
def _entries() -> list[EntryPoint]:
    return sorted(set(entry_points(group=_GROUP)), key=lambda entry: entry.name)


def _load(entry: EntryPoint) -> None:
    backend = None
    try:
        backend = _checked(entry.load()())
    except Exception as error:
        if entry.pattern.match(entry.value) and _slot.is_importing(entry.module):
            return  # its package imported torch, and has not got as far as the class
        package = entry.dist.name if entry.dist else entry.value
        warn_once(
            f"the backend {entry.name} of the package {package} failed to load and is left out "
            f"({type(error).__name__}: {error}). Upgrade or uninstall that package."
        )
    # Loading may have come back here, through an import that is watched.
    _loaded.setdefault(entry, backend)


def _checked(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError("it is not a subclass of hf_anydevice.backends.Backend")
    if not all(isinstance(getattr(backend, word, None), str) for word in ("name", "device_type")):
        raise TypeError("it must set `name` and `device_type`")
    backend.is_present()  # if this raises, it should do so here and not in every import
    return backend
