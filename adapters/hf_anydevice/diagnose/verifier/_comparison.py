"""Compares one output with the CPU's, a piece at a time, so that comparing takes little memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ._tolerance import Tolerance, allowed_error, distance, is_inexact, typical

_PIECE = 2**18
# How much worse than the CPU at the same precision, or than rounded inputs, a right kernel may be.
_MARGIN = 4


class Comparison:
    def __init__(
        self, actual: Tensor, expected: Tensor, before: Tensor | None, tolerance: Tolerance | None
    ) -> None:
        """`before` is what an in-place output held. With no tolerance, values must be equal."""
        self.tolerance = tolerance
        self._shapes = list(actual.shape), list(expected.shape)
        self._actual, self._expected = actual.reshape(-1), expected.reshape(-1)
        self._before = before.reshape(-1) if before is not None and before.shape == expected.shape else None
        self._plain: Tensor | None = None
        self._spread: Tensor | None = None
        # Added to every value's allowance.
        self._slack = 0.0
        self._accepts_any_for_nan = False

    def allow_for_plain(self, plain: Tensor | None, is_elementwise: bool) -> None:
        """The CPU's result at the device's own precision is right too, and so is one that is as far off."""
        if plain is None or list(plain.shape) != self._shapes[1] or self._is_malformed():
            return
        self._plain = plain.reshape(-1)
        if self.tolerance is not None and not is_elementwise and is_inexact(plain.dtype):
            for piece in self._pieces():
                gaps = distance(self._plain[piece], self._expected[piece])
                moderate = self._expected[piece].abs() < torch.finfo(self._actual.dtype).max / 4
                worst = gaps.where(moderate & self._plain[piece].isfinite(), 0).max()
                self._slack = max(self._slack, _MARGIN * float(worst))

    def allow_for_shake(self, shaken: Tensor, is_elementwise: bool) -> None:
        """Where terms cancel, rounding moves a result by far more than its own size would say."""
        if list(shaken.shape) != self._shapes[1] or self._is_malformed():
            return
        moved = (shaken.reshape(-1) - self._expected).abs().nan_to_num_(0, 0, 0).mul_(_MARGIN)
        if not is_elementwise:  # a few shakes leave some values where they were
            moved += typical(moved, self._actual.dtype)
        self._spread = moved if self._spread is None else torch.maximum(moved, self._spread, out=moved)

    def allow_anything_for_nan(self) -> None:
        self._accepts_any_for_nan = True

    def error(self) -> str:
        if self._shapes[0] != self._shapes[1]:
            return "its shape is {}, and the CPU's {}".format(*self._shapes)
        if self._is_malformed():
            dtype = str(self._actual.dtype).removeprefix("torch.")
            largest = float(self._gaps_by_value().max()) if self._actual.numel() else 0
            return f"it gives {dtype} and the CPU {_kind(self._expected.dtype)}, up to {largest:.3g} apart"
        count, worst, worst_place = 0, 0.0, 0
        for piece in self._pieces():
            gaps = self._wrong_gaps(piece)
            if wrong := int(gaps.count_nonzero()):
                count += wrong
                if (gap := float(gaps.max())) > worst:
                    worst, worst_place = gap, piece.start + int(gaps.argmax())
        if not count:
            return ""
        actual, expected = (_number(each[worst_place]) for each in (self._actual, self._expected))
        size = f", by up to {worst:.3g}" if worst < torch.finfo(torch.float32).max else ""
        share = f"{count:,} of {len(self._actual):,}"
        return f"{share} values are wrong{size}: {actual} where the CPU has {expected}"

    def _wrong_gaps(self, piece: slice) -> Tensor:
        """Zero for each value that is right."""
        actual, expected = self._actual[piece], self._expected[piece]
        gaps = distance(actual, expected)
        allowed: Tensor | float = 0.0
        if self.tolerance is not None and gaps.any():
            before = None if self._before is None else self._before[piece].to(expected.dtype)
            wide = expected.to(torch.promote_types(expected.dtype, torch.float32))
            allowed = allowed_error(wide, before, actual.dtype, self.tolerance) + self._slack
            allowed = allowed if self._spread is None else allowed + self._spread[piece]
        is_right = gaps <= allowed
        if self._plain is not None:
            is_right |= distance(actual, self._plain[piece]) <= allowed
        if self._accepts_any_for_nan:
            is_right |= expected.isnan()
        return gaps.masked_fill_(is_right, 0)

    def _gaps_by_value(self) -> Tensor:
        return (self._actual.to(torch.complex64) - self._expected.to(torch.complex64)).abs()

    def _is_malformed(self) -> bool:
        return self._shapes[0] != self._shapes[1] or _kind(self._actual.dtype) != _kind(self._expected.dtype)

    def _pieces(self) -> Iterator[slice]:
        return (slice(start, start + _PIECE) for start in range(0, len(self._expected), _PIECE))


def _kind(dtype: torch.dtype) -> str:
    if is_inexact(dtype):
        return "complex numbers" if dtype.is_complex else "floats"
    return "booleans" if dtype == torch.bool else "integers"


def _number(value: Tensor) -> str:
    return f"{value.item():.6g}" if is_inexact(value.dtype) else str(value.item())
