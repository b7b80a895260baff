"""Tries a kernel on the user's own matrix, with numbers of ours: is it right, and is it faster?"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from .encoding import Encoding, Parts

# A look-up is `expand` for the rows that an embedding names.
Use = Literal["product", "expand", "look-up"]
# A misread code is off by the size of a weight, so these leave room for any order of summing, and for TF32.
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.005, torch.bfloat16: 0.025}
# Sets of inputs from which the typical size of each output is taken.
_DRAWS = 5
_TIMED_RUNS = 3


class Verdict(str, enum.Enum):
    FASTER = "faster"
    SLOWER = "slower"
    # It was not timed, since the user asked for it.
    RIGHT = "right"
    WRONG = "wrong"
    # It does not compile, or it raises.
    BROKEN = "broken"
    # Written before a trial, and so left behind by one that ends the process.
    FATAL = "fatal"


class Call(NamedTuple):
    """A kind of call. A kernel is tried for each, since each may be compiled apart."""

    use: Use
    encoding: Encoding
    parts: Parts
    dtype: torch.dtype
    # How many inputs are multiplied, or rows expanded or looked up.
    length: int
    has_bias: bool = False
    # Whether a product is over chosen experts.
    is_stack: bool = False

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device


class Trial:
    """`plain` has the kernels' methods, written in plain torch."""

    def __init__(self, call: Call, plain: Any, backend: Backend) -> None:
        self._call, self._plain, self._backend = call, plain, backend
        self._generator = torch.Generator().manual_seed(0)
        self._run: Callable[[Any], Tensor]
        self._run, expected, typical = self._product() if call.use == "product" else self._expansion()
        # Below its smallest normal number a type has few digits, as float16 has for an untrained token's row.
        limits, tolerance = torch.finfo(call.dtype), _TOLERANCES[call.dtype]
        if not limits.smallest_normal < float(expected.abs().max()) < limits.max:
            raise ValueError("the values vanish or overflow, so a comparison would show nothing")
        self._expected = expected
        self._allowed = (expected.abs() + typical + limits.smallest_normal) * tolerance

    def is_right(self, kernels: Any) -> bool:
        """Twice, since a race between threads may show only now and then."""
        return self._agrees(self._run(kernels)) and self._agrees(self._run(kernels))

    def is_faster(self, kernels: Any, rival: Any) -> bool:
        """They take turns, so that other work on the machine hinders both. The best times count."""
        turns = [(self._seconds(kernels), self._seconds(rival)) for _ in range(_TIMED_RUNS)]
        ours, theirs = map(min, zip(*turns, strict=True))
        return ours < theirs

    def _agrees(self, found: Tensor) -> bool:
        if (found.shape, found.dtype) != (self._expected.shape, self._call.dtype):
            return False
        return bool(((found.float() - self._expected).abs() <= self._allowed).all())

    def _seconds(self, kernels: Any) -> float:
        self._backend.synchronize()
        start = time.perf_counter()
        self._run(kernels)
        self._backend.synchronize()
        return time.perf_counter() - start

    def _product(self) -> tuple[Callable[[Any], Tensor], Tensor, Tensor]:
        _, encoding, parts, _, count, has_bias, is_stack = self._call
        stack = parts["codes"].shape[:1] if is_stack else ()
        experts = self._spread(len(parts["codes"])) if is_stack else None
        # No sum is larger than a weight, so none overflows.
        draws = self._normal(_DRAWS * count, encoding.columns, scale=encoding.columns**-0.5)
        repeated = None if experts is None else experts.repeat(_DRAWS)
        results = self._plain.product(draws.float(), encoding, parts, None, repeated).view(_DRAWS, count, -1)
        # The last set, because a model's inputs may also start within their storage.
        expected, sizes, inputs, bias = results[-1], results.abs().mean(0), draws[-count:], None
        if has_bias:
            bias = self._normal(*stack, encoding.rows, scale=float(sizes.mean()))
            expected = expected + (bias if experts is None else bias[experts])
        return (
            lambda kernels: kernels.product(inputs, encoding, parts, bias, experts),
            expected,
            sizes + sizes.mean(),
        )

    def _expansion(self) -> tuple[Callable[[Any], Tensor], Tensor, Tensor]:
        use, encoding, parts, dtype, count, *_ = self._call
        # The last whole slice has the largest offsets.
        stop = encoding.rows // count * count
        rows = self._spread(encoding.rows) if use == "look-up" else slice(stop - count, stop)
        expected = self._plain.expand(encoding, parts, rows, torch.float32)
        return (
            lambda kernels: kernels.expand(encoding, parts, rows, dtype),
            expected,
            expected.abs().mean(),
        )

    def _spread(self, total: int) -> Tensor:
        """Numbers from the last down to the first."""
        numbers = torch.linspace(total - 1, 0, self._call.length, dtype=torch.float64)
        return numbers.long().to(self._call.device)

    def _normal(self, *shape: int, scale: float) -> Tensor:
        numbers = torch.randn(shape, generator=self._generator, dtype=torch.float32) * scale
        return numbers.to(self._call.dtype).to(self._call.device)
