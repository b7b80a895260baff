"""How a launch cuts up a matrix. Nothing is tuned at run time: see `benchmarks/gpu_kernels.py --sweep`."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..encoding import Encoding
from ._layout import GGUF


class Plan(NamedTuple):
    """The kernels' constants, in the order of their arguments."""

    family: str
    rows: int
    columns: int
    bits: int
    height: int
    width: int
    codes: str | None
    scales: str | None
    zero: int
    # A thread takes a run of columns at a time, mostly sixteen bytes. Each share of a run has one scale.
    run: int
    share: int
    gap: int


class Tiling(NamedTuple):
    """A thread's rows, and a program's threads along a row and across the rows. All are powers of two."""

    own: int
    runs: int
    across: int = 1

    @property
    def rows(self) -> int:
        return self.own * self.across


@functools.cache
def plan(encoding: Encoding, is_reordered: bool) -> Plan:
    family, columns, (height, width) = encoding.family, encoding.columns, encoding.block
    bits, gap = (GGUF[family].bits, GGUF[family].gap) if family in GGUF else (encoding.bits, 16)
    run = 16 if bits == 8 or family == "awq" else 32
    if is_reordered:
        # A scale for each column takes many registers.
        run, share = 8 if family == "gptq" else run, 1
    elif family == "nf4":
        share = math.gcd(columns, run)
    else:
        share = run if width >= columns else math.gcd(width, run)
    numbers = encoding.codes, encoding.scales, encoding.zero
    return Plan(family, encoding.rows, columns, bits, height, width, *numbers, run, share, gap)


def product_tiling(plan: Plan, warp_size: int) -> Tiling:
    """A thread's rows share the inputs that it loads. Eight threads across read whole sectors of memory."""
    if plan.family in ("gptq", "awq"):
        return Tiling(8 if plan.family == "awq" else 4, 32, 8)
    if plan.share < 16 or plan.columns % plan.run:
        return Tiling(1, 64)
    # AMD's compiler holds all of a thread's values at once, and a warp of 64 has few registers for each.
    return Tiling(2 if warp_size > 32 else 4, 64)


def expand_tiling(plan: Plan, is_look_up: bool) -> Tiling:
    if plan.family in ("gptq", "awq") and not is_look_up:
        return Tiling(8 if plan.family == "awq" else 4, 8, 16)
    return Tiling(1, 128)
