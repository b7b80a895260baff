"""The two kernels. A thread takes one run of columns at a time, in each of its OWN rows.

A program has RUNS times ACROSS threads. Those across share a run and take neighbouring rows, which suits
the formats that are stored with an input to a row.
"""

import triton
import triton.language as tl

from ._formats import awq, gptq, nf4, q4_0, q4_or_5_k, q6_k, q8_0, scaled
from ._tiles import clamp, gather, places, vectors

# Triton 3.1 cannot pass a tuple, so the lists of arguments are long.
# fmt: off


@triton.jit
def _values(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, groups: tl.tensor,
    levels: tl.tensor, scale_scales: tl.tensor, scale_table: tl.tensor, scale_offset: tl.tensor,
    expert: tl.tensor, first: tl.tensor, row: tl.tensor, run: tl.tensor,
    FAMILY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, CODES: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr,
    RUN: tl.constexpr, SHARE: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tensor:
    """Cut into pieces of sixteen bytes of a result: (piece of the run, place in the piece, row, thread)."""
    # Even where nothing is past the end: a load that is contiguous along the threads gets another layout.
    run = tl.minimum(run, (COLUMNS - 1) // RUN)[None, None, :]
    first, row = tl.minimum(first, (ROWS - 1) // row.shape[0] * row.shape[0])[None, :, :], row[None, :, :]
    if FAMILY == "scaled":
        values = scaled(
            codes, scales, zeros, offsets, groups, expert, row, run,
            ROWS, COLUMNS, BITS, HEIGHT, WIDTH, CODES, SCALES, ZERO, RUN, SHARE,
        )
    elif FAMILY == "gptq":
        values = gptq(
            codes, scales, zeros, groups, expert, first, row, run,
            ROWS, COLUMNS, BITS, WIDTH, ZERO, RUN, SHARE,
        )
    elif FAMILY == "awq":
        values = awq(codes, scales, zeros, expert, first, row, run, ROWS, COLUMNS, WIDTH, RUN, SHARE)
    elif FAMILY == "nf4":
        values = nf4(
            codes, scales, levels, scale_scales, scale_table, scale_offset, expert, row, run,
            ROWS, COLUMNS, SHARE,
        )
    elif FAMILY == "q4_0":
        values = q4_0(codes, expert * ROWS + row, run, COLUMNS)
    elif FAMILY == "q8_0":
        values = q8_0(codes, expert * ROWS + row, run, COLUMNS)
    elif FAMILY == "q6_k":
        values = q6_k(codes, expert * ROWS + row, run, COLUMNS)
    else:
        values = q4_or_5_k(codes, expert * ROWS + row, run, COLUMNS, BITS)
    return tl.reshape(values, (RUN // PIECE, PIECE, values.shape[1], values.shape[2]))


@triton.jit
def _starts(run: tl.tensor, RUN: tl.constexpr, GAP: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Where each piece starts. In GGUF's K types a run's second half lies GAP columns after its first."""
    piece, run = places(RUN // PIECE) * PIECE, run[None, None, :]
    if GAP > 16:
        start = run // (GAP // 16) * (2 * GAP) + run % (GAP // 16) * 16 + piece // 16 * GAP + piece % 16
    else:
        start = run * RUN + piece
    return start


@triton.jit(do_not_specialize=["count", "stacked"])
def product(
    results: tl.tensor, inputs: tl.tensor, bias: tl.tensor, experts: tl.tensor,
    count: tl.tensor, stacked: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, groups: tl.tensor,
    levels: tl.tensor, scale_scales: tl.tensor, scale_table: tl.tensor, scale_offset: tl.tensor,
    FAMILY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, CODES: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr,
    RUN: tl.constexpr, SHARE: tl.constexpr, GAP: tl.constexpr,
    OWN: tl.constexpr, RUNS: tl.constexpr, ACROSS: tl.constexpr,
) -> None:
    """A program takes one of `count` inputs. Neighbours take the same rows, which the cache then serves."""
    PIECE: tl.constexpr = 128 // inputs.dtype.element_ty.primitive_bitwidth
    token, tile = (tl.program_id(0) % count).to(tl.int64), tl.program_id(0) // count
    thread = tl.arange(0, RUNS * ACROSS)
    first = (tile * ACROSS + thread[None, :] % ACROSS) * OWN
    row = clamp(first + tl.arange(0, OWN)[:, None], ROWS, OWN * ACROSS)
    chosen = tl.zeros((), tl.int64)
    if experts is not None:
        chosen = tl.load(experts + token).to(tl.int64)
    expert = tl.minimum(tl.maximum(chosen, 0), stacked - 1)

    sums = tl.zeros((OWN, RUNS * ACROSS), tl.float32)
    for start in range(0, (COLUMNS + RUN - 1) // RUN, RUNS):
        run = start + thread // ACROSS
        values = _values(
            codes, scales, zeros, offsets, groups, levels, scale_scales, scale_table, scale_offset,
            expert, first, row, run,
            FAMILY, ROWS, COLUMNS, BITS, HEIGHT, WIDTH, CODES, SCALES, ZERO, RUN, SHARE, PIECE,
        )
        column = _starts(tl.minimum(run, (COLUMNS - 1) // RUN), RUN, GAP, PIECE)
        if COLUMNS % RUN == 0:
            factors = vectors(inputs, token * (COLUMNS // PIECE) + column // PIECE, PIECE)
        else:
            column += tl.arange(0, PIECE)[None, :, None]
            factors = gather(inputs, token * COLUMNS + tl.minimum(column, COLUMNS - 1))
        terms = values * factors.to(tl.float32)[:, :, None, :]
        if COLUMNS % RUN != 0:
            terms = tl.where(column[:, :, None, :] < COLUMNS, terms, 0.0)
        sums += tl.where(run[None, :] * RUN < COLUMNS, tl.sum(tl.sum(terms, 1), 0), 0.0)

    totals = tl.sum(tl.reshape(sums, (OWN, RUNS, ACROSS)), 1)
    output = (tile * ACROSS + tl.arange(0, ACROSS)[None, :]) * OWN + tl.arange(0, OWN)[:, None]
    if bias is not None:
        totals += tl.load(bias + expert * ROWS + clamp(output, ROWS, OWN * ACROSS)).to(tl.float32)
    totals = tl.where(chosen == expert, totals, 0.0)
    tl.store(results + token * ROWS + output, totals.to(results.dtype.element_ty), output < ROWS)


@triton.jit(do_not_specialize=["start", "stop"])
def expand(
    results: tl.tensor, numbers: tl.tensor, start: tl.tensor, stop: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, groups: tl.tensor,
    levels: tl.tensor, scale_scales: tl.tensor, scale_table: tl.tensor, scale_offset: tl.tensor,
    FAMILY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, CODES: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr,
    RUN: tl.constexpr, SHARE: tl.constexpr, GAP: tl.constexpr,
    OWN: tl.constexpr, RUNS: tl.constexpr, ACROSS: tl.constexpr,
) -> None:
    """A program writes a tile of the rows from `start` to `stop`, or of the row that `numbers` names."""
    PIECE: tl.constexpr = 128 // results.dtype.element_ty.primitive_bitwidth
    tile, thread = start // (OWN * ACROSS) + tl.program_id(0), tl.arange(0, RUNS * ACROSS)
    first = (tile * ACROSS + thread[None, :] % ACROSS) * OWN
    output, run = first + tl.arange(0, OWN)[:, None], tl.program_id(1) * RUNS + thread // ACROSS
    row = clamp(output, ROWS, OWN * ACROSS)
    if numbers is not None:
        number = tl.load(numbers + tile)
        row = tl.zeros_like(row) + tl.minimum(tl.maximum(number, 0), ROWS - 1).to(tl.int32)
        first = row
    values = _values(
        codes, scales, zeros, offsets, groups, levels, scale_scales, scale_table, scale_offset,
        tl.zeros((), tl.int64), first, row, run,
        FAMILY, ROWS, COLUMNS, BITS, HEIGHT, WIDTH, CODES, SCALES, ZERO, RUN, SHARE, PIECE,
    )
    if numbers is not None:
        values = tl.where((number == row)[None, None, :, :], values, float("nan"))
    # Dividing and multiplying shows Triton that a piece is aligned.
    column = _starts(run, RUN, GAP, PIECE) // PIECE * PIECE + tl.arange(0, PIECE)[None, :, None]
    output, column = output[None, None, :, :], column[:, :, None, :]
    is_wanted = (output >= start) & (output < stop) & (column < COLUMNS)
    place = (output - start).to(tl.int64) * COLUMNS + column
    tl.store(results + place, values.to(results.dtype.element_ty), is_wanted)
