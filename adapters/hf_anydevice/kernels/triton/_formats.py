"""A function for each format, which gives a tile of its values in float32.

`expert` has 64 bits, and so has every offset that it enters. `row`, `run` and a thread's `first` row are
within the matrix. A run has RUN columns, of which SHARE at a time have one scale.
"""

import triton
import triton.language as tl

from ._bits import floats, half, integers, signed_bytes
from ._tiles import clamp, eight_halves, four_words, gather, own_rows, places, spread

# fmt: off


@triton.jit
def _stream(
    codes: tl.tensor, row: tl.tensor, run: tl.tensor, BYTES: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sixteen bytes of a row that has BYTES: for each code, the word that holds it and its shift."""
    UNIT: tl.constexpr = 4 if BYTES % 4 == 0 else 1
    if BYTES % 16 == 0:
        words = four_words(codes, row * (BYTES // 16) + run)
    else:
        units = codes.to(tl.pointer_type(tl.int32 if UNIT == 4 else tl.uint8))
        unit = tl.minimum(run * (16 // UNIT) + places(16 // UNIT), BYTES // UNIT - 1)
        words = gather(units, row * (BYTES // UNIT) + unit).to(tl.int32)
    return spread(words, 8 * UNIT // BITS), places(128 // BITS) * BITS % (8 * UNIT)


@triton.jit
def _group(
    groups: tl.tensor, expert: tl.tensor, run: tl.tensor,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, SHARE: tl.constexpr,
) -> tl.tensor:
    """The group of each share of the run."""
    column = clamp(run * RUN + places(RUN // SHARE) * SHARE, COLUMNS, RUN)
    group = column // WIDTH
    if groups is not None:
        group = gather(groups, expert * COLUMNS + column).to(tl.int32)
    return group


@triton.jit
def scaled(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, offsets: tl.tensor, groups: tl.tensor,
    expert: tl.tensor, row: tl.tensor, run: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    CODES: tl.constexpr, SCALES: tl.constexpr, ZERO: tl.constexpr, RUN: tl.constexpr, SHARE: tl.constexpr,
) -> tl.tensor:
    """MLX, compressed-tensors, FP8 and MXFP4."""
    UNIT: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth
    GROUPS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    BYTES: tl.constexpr = (COLUMNS * BITS + UNIT - 1) // UNIT * UNIT // 8
    words, shift = _stream(codes, expert * ROWS + row, run, BYTES, BITS)
    group = _group(groups, expert, run, COLUMNS, WIDTH, RUN, SHARE)
    block = (expert * ((ROWS + HEIGHT - 1) // HEIGHT) + row // HEIGHT) * GROUPS + group

    zero = ZERO
    if zeros is not None:
        if zeros.dtype.element_ty == tl.int32:
            word = (expert * ((ROWS * BITS + 31) // 32) + row // (32 // BITS)) * GROUPS + group
            stored = (gather(zeros, word) >> (row % (32 // BITS) * BITS)) & ((1 << BITS) - 1)
        else:
            stored = gather(zeros, block)
        zero = spread(stored.to(tl.float32), SHARE) + ZERO

    if CODES is None:
        values = integers(words, shift, BITS, zero)
    elif CODES == "int8":
        values = signed_bytes(words, shift, zero)
    else:
        values = floats(words, shift, CODES)

    if scales is not None:
        scale = gather(scales, block)
        if SCALES is not None:
            scale = floats(scale.to(tl.int32), 0, SCALES)
        values *= spread(scale.to(tl.float32), SHARE)
    if offsets is not None:
        values += spread(gather(offsets, block).to(tl.float32), SHARE)
    return values


@triton.jit
def gptq(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor,
    expert: tl.tensor, first: tl.tensor, row: tl.tensor, run: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, ZERO: tl.constexpr,
    RUN: tl.constexpr, SHARE: tl.constexpr,
) -> tl.tensor:
    """A word of codes holds EACH columns of a row, and one word holds the zero points of a thread's rows."""
    EACH: tl.constexpr = 32 // BITS
    word = clamp(run * (RUN // EACH) + places(RUN // EACH), COLUMNS // EACH, RUN // EACH)
    words = spread(own_rows(codes, expert * (COLUMNS // EACH) + word, first, row, ROWS), EACH)
    group = _group(groups, expert, run, COLUMNS, WIDTH, RUN, SHARE) + expert * ((COLUMNS - 1) // WIDTH + 1)
    stored = gather(zeros, group * ((ROWS + EACH - 1) // EACH) + first // EACH) >> (row % EACH * BITS)
    zero = ((stored + ZERO) & ((1 << BITS) - 1)).to(tl.float32)
    scale = own_rows(scales, group, first, row, ROWS).to(tl.float32)
    return integers(words, places(RUN) * BITS % 32, BITS, spread(zero, SHARE)) * spread(scale, SHARE)


@triton.jit
def awq(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    expert: tl.tensor, first: tl.tensor, row: tl.tensor, run: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, SHARE: tl.constexpr,
) -> tl.tensor:
    """A word holds a thread's rows of one column: the even ones, and then the odd."""
    within = (first + tl.arange(0, row.shape[1])[None, :, None]) & 7
    shift = within // 2 * 4 + within % 2 * 16
    column = expert * COLUMNS + clamp(run * RUN + places(RUN), COLUMNS, RUN)
    words = gather(codes, column * (ROWS // 8) + first // 8)
    group = _group(None, expert, run, COLUMNS, WIDTH, RUN, SHARE) + expert * ((COLUMNS - 1) // WIDTH + 1)
    zero = integers(gather(zeros, group * (ROWS // 8) + first // 8), shift, 4, 0)
    scale = own_rows(scales, group, first, row, ROWS).to(tl.float32)
    return integers(words, shift, 4, spread(zero, SHARE)) * spread(scale, SHARE)


@triton.jit
def nf4(
    codes: tl.tensor, scales: tl.tensor, levels: tl.tensor,
    scale_scales: tl.tensor, scale_table: tl.tensor, scale_offset: tl.tensor,
    expert: tl.tensor, row: tl.tensor, run: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SHARE: tl.constexpr,
) -> tl.tensor:
    """A byte has its first code in its high half, and a block of 64 may span two rows."""
    BLOCKS: tl.constexpr = (ROWS * COLUMNS + 63) // 64
    words, shift = _stream(codes, expert * ROWS + row, run, COLUMNS // 2, 4)
    block = (row.to(tl.int64) * COLUMNS + clamp(run * 32 + places(32 // SHARE) * SHARE, COLUMNS, 32)) >> 6
    scale = gather(scales, expert * BLOCKS + block)
    if scale_table is not None:
        factor = gather(scale_scales, expert * ((BLOCKS + 255) // 256) + (block >> 8))
        scale = gather(scale_table, expert * 256 + scale.to(tl.int32)) * factor
        scale += tl.load(scale_offset + expert)
    return gather(levels, (words >> (shift ^ 4)) & 15) * spread(scale, SHARE)


@triton.jit
def q4_0(codes: tl.tensor, row: tl.tensor, run: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    halves, block = codes.to(tl.pointer_type(tl.uint16)), (row * (COLUMNS // 32) + run) * 9
    words, shift = spread(eight_halves(halves, block + 1), 4, 2), places(32) % 4 * 8 + places(32) // 16 * 4
    return integers(words, shift, 4, 8) * half(gather(halves, block))


@triton.jit
def q8_0(codes: tl.tensor, row: tl.tensor, run: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    halves, block = codes.to(tl.pointer_type(tl.uint16)), (row * (COLUMNS // 32) + run // 2) * 17
    words = spread(eight_halves(halves, block + 1 + run % 2 * 8), 4)
    return signed_bytes(words, places(16) % 4 * 8, 0) * half(gather(halves, block))


@triton.jit
def q4_or_5_k(
    codes: tl.tensor, row: tl.tensor, run: tl.tensor, COLUMNS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The low halves of a run's bytes belong to one part of 32 columns, and the high halves to the next."""
    VECTORS: tl.constexpr = 1 + 2 * BITS
    block, part = (row * (COLUMNS // 256) + run // 8) * VECTORS, run % 8 // 2 * 2 + places(2)
    header, byte = codes.to(tl.pointer_type(tl.int32)), part % 4 * 8
    units, low = gather(header, 4 * block), gather(header, 4 * block + 3) >> byte
    scale, least = gather(header, 4 * block + 1) >> byte, gather(header, 4 * block + 2) >> byte
    # Six bits each. The last four parts keep their top two bits in the bytes of the first four.
    scale = tl.where(part < 4, scale & 63, (low & 15) | ((scale >> 2) & 48))
    least = tl.where(part < 4, least & 63, ((low >> 4) & 15) | ((least >> 2) & 48))
    scale, least = half(units) * scale.to(tl.float32), half(units >> 16) * least.to(tl.float32)

    words, shift = spread(four_words(codes, block + (VECTORS - 8) + run % 8), 4, 2), places(32) % 4 * 8
    if BITS == 5:
        fifths = spread(four_words(codes, block + 1 + run % 2), 4, 2) >> spread(part, 16)
        words = ((words >> (places(32) // 16 * 4)) & 0x0F0F0F0F) | ((fifths & 0x01010101) << 4)
    else:
        shift += places(32) // 16 * 4
    return integers(words, shift, BITS, 0) * spread(scale, 16) - spread(least, 16)


@triton.jit
def q6_k(codes: tl.tensor, row: tl.tensor, run: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Each side of a block is four runs. The high halves of their bytes lie 64 columns on."""
    halves, block = codes.to(tl.pointer_type(tl.uint16)), (row * (COLUMNS // 256) + run // 8) * 105
    side, quarter, nibble = run % 8 // 4, run % 4, places(32) // 16 * 4
    low = spread(eight_halves(halves, block + run % 8 * 8), 4, 2) >> nibble
    high = spread(eight_halves(halves, block + 64 + side * 16 + run % 2 * 8), 4, 2)
    words = (low & 0x0F0F0F0F) | (((high >> (quarter // 2 * 2 + nibble)) & 0x03030303) << 4)
    scale = gather(codes.to(tl.pointer_type(tl.int8)), 2 * block + 192 + side * 8 + quarter + places(2) * 4)
    scale = half(gather(halves, block + 104)) * scale.to(tl.float32)
    return integers(words, places(32) % 4 * 8, 6, 32) * spread(scale, 16)
