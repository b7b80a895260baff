"""Chooses the calls to check: each with new shapes, dtypes or scalars, but ever fewer of similar ones."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

# Of signatures that are alike, so many are checked, and after them the 16th, the 32nd and so on.
_CHECKED_OF_A_KIND = 8
# A call whose values proved nothing is tried again at these calls of its signature. The last lies beyond the
# first step of a deep model, in which an adapter's weights are zero.
_TRIES = (1, 4, 16, 64, 256, 1024)
# How many signatures are kept. One that is forgotten counts as new.
_MOST_REMEMBERED = 2**15


def signature(value: Any) -> Hashable:
    """What tells one call from another. This runs for every call, so it must be fast."""
    if isinstance(value, Tensor):
        # The offset counts only as zero, small, or beyond 32 bits.
        return value.shape, value.stride(), value.dtype, value.device, -value.storage_offset() >> 31
    if isinstance(value, (list, tuple)):
        return tuple(map(signature, value))
    return value.__class__, value  # since 1, 1.0 and True are equal


def _kind(value: Any) -> Hashable:
    """What stays when a sequence grows by a token, or a learning rate falls."""
    if isinstance(value, Tensor):
        order = tuple(sorted(range(value.dim()), key=value.stride().__getitem__))
        far = -value.storage_offset() >> 31
        return _kind(value.shape), order, value.is_contiguous(), value.dtype, value.device, far
    if isinstance(value, (list, tuple)):
        return tuple(map(_kind, value))
    if type(value) is int and value > 0:  # in half octaves, which end at the powers of two
        shift = max((value - 1).bit_length() - 2, 0)
        return shift, (value - 1) >> shift
    return value if isinstance(value, (bool, str, torch.dtype)) else type(value).__name__


class Schedule:
    def __init__(self, checks_all: bool) -> None:
        # Signatures that need no further look.
        self.settled: set[Hashable] = set()
        self._checks_all = checks_all
        self._calls_of_unsettled: dict[Hashable, int] = {}
        self._kinds: collections.Counter[Hashable] = collections.Counter()

    def is_due(self, key: Hashable, operator: Any, arguments: Any) -> bool:
        """Whether to check this call. A signature that is passed over as too similar is never checked."""
        if key in self._calls_of_unsettled:
            self._calls_of_unsettled[key] = calls = self._calls_of_unsettled[key] + 1
            return calls in _TRIES
        if self._checks_all:
            return True
        kind = operator, _kind(arguments)
        self._kinds[kind] = count = self._kinds[kind] + 1
        if count <= _CHECKED_OF_A_KIND or count.bit_count() == 1:
            return True
        self.settle(key)
        return False

    def is_first_try(self, key: Hashable) -> bool:
        return key not in self._calls_of_unsettled

    def try_again(self, key: Hashable) -> None:
        if len(self._calls_of_unsettled) >= _MOST_REMEMBERED:
            self._calls_of_unsettled.clear()
        if self._calls_of_unsettled.setdefault(key, 1) >= _TRIES[-1]:
            self.settle(key)

    def settle(self, key: Hashable) -> None:
        self._calls_of_unsettled.pop(key, None)
        if len(self.settled) >= _MOST_REMEMBERED:
            self.settled.clear()
        if not self._checks_all:
            self.settled.add(key)
