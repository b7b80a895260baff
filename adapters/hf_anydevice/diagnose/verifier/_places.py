"""Where a call comes from. One in the backward pass is traced to the forward call that it belongs to."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import NamedTuple

import torch
from torch.nn import Module

from .._sites import Site, here

_MOST_NODES = 50_000


class Place(NamedTuple):
    site: Site
    module: str
    is_backward: bool


class _Origin(NamedTuple):
    site: Site
    # The outermost and the innermost that were running. Their names are looked up only for a fault.
    modules: tuple[weakref.ref[Module], ...]


class Places:
    """Walking the stack is slow, so autograd's nodes are recorded only in a step that has new calls."""

    def __init__(self) -> None:
        self.is_recording = True
        self._origins: dict[int, _Origin] = {}
        self._last_node = _last_node()
        self._has_seen_backward = False
        self._thread = threading.get_ident()

    def note_new_call(self) -> None:
        if torch._C._current_autograd_node() is None:
            self.is_recording, self._has_seen_backward = True, False

    def record(self) -> None:
        if torch._C._current_autograd_node() is not None:
            self._has_seen_backward = True
        elif (node := _last_node()) != self._last_node:
            self._last_node = node
            if self._has_seen_backward or len(self._origins) >= _MOST_NODES:
                self.is_recording, self._origins = False, {}
            else:
                self._origins[node] = _origin()

    def here(self) -> Place:
        origin, node = _origin(), torch._C._current_autograd_node()
        if node is not None and not origin.modules:  # which checkpointing would be running again
            waiting = _Origin(here(sys._current_frames().get(self._thread)), ())
            origin = self._origins.get(node._sequence_nr(), waiting)
            return Place(origin.site, _name(origin), is_backward=True)
        return Place(origin.site, _name(origin), is_backward=False)


def _last_node() -> int:
    """Autograd makes a call's node before the call runs."""
    return torch._C._autograd._get_sequence_nr() - 1


def _origin() -> _Origin:
    running, frame = [], sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code is Module._call_impl.__code__:
            running.append(frame.f_locals["self"])
    return _Origin(here(), tuple(map(weakref.ref, running[-1:] + running[:1])))


def _name(origin: _Origin) -> str:
    outermost, innermost = [reference() for reference in origin.modules] or (None, None)
    if outermost is None or innermost is None:
        return ""
    path = next((name for name, module in outermost.named_modules() if module is innermost), "")
    return f"{path} ({type(innermost).__name__})" if path else type(innermost).__name__
