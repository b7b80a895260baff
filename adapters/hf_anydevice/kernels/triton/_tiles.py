"""Loads tiles. A tile has three axes: the place in a run of columns, the row, and the thread.

Each thread should hold the first two axes whole. What depends on the place alone is then a constant to the
compiler, a value that `spread` repeats stays in one register, and no weight passes through shared memory.
Triton chooses a layout for each load, and among several axes its releases choose differently. So a load here
has one axis, in which the thread counts fastest, and perhaps a second of sixteen bytes at most.
"""

import triton
import triton.language as tl


@triton.jit
def places(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COUNT)[:, None, None]


@triton.jit
def gather(pointer: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.load(pointer + tl.reshape(offsets, (offsets.numel,))), offsets.shape)


@triton.jit
def vectors(pointer: tl.tensor, numbers: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads these aligned vectors, each at once: (the leading axes of `numbers`, element, thread)."""
    THREADS: tl.constexpr = numbers.shape[2]
    starts = tl.reshape(numbers, (numbers.numel,)) * WIDTH
    loaded = tl.load(pointer + (starts[:, None] + tl.arange(0, WIDTH)[None, :]))
    return tl.permute(tl.reshape(loaded, (numbers.numel // THREADS, THREADS, WIDTH)), (0, 2, 1))


@triton.jit
def four_words(pointer: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """For each row and thread, the aligned sixteen bytes that have this number."""
    return tl.permute(vectors(pointer.to(tl.pointer_type(tl.int32)), numbers, 4), (1, 0, 2))


@triton.jit
def eight_halves(pointer: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Four words from an address that is only even. AMD's compiler makes one load of them."""
    offsets = start + 2 * places(4)
    return gather(pointer, offsets).to(tl.int32) | (gather(pointer, offsets + 1).to(tl.int32) << 16)


@triton.jit
def own_rows(
    pointer: tl.tensor, line: tl.tensor, first: tl.tensor, row: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """From lines that have an element for each row. A thread's rows start at `first`."""
    OWN: tl.constexpr = row.shape[1]
    if ROWS // OWN * OWN == ROWS:
        tile = vectors(pointer, line * (ROWS // OWN) + first // OWN, OWN)
    else:
        tile = gather(pointer, line * ROWS + row)
    return tile


@triton.jit
def spread(tile: tl.tensor, EACH: tl.constexpr, WHOLE: tl.constexpr = 1) -> tl.tensor:
    """Along the first axis, repeats each element and then the whole."""
    PLACES: tl.constexpr = tile.shape[0]
    ROWS: tl.constexpr = tile.shape[1]
    THREADS: tl.constexpr = tile.shape[2]
    if PLACES > 1:
        apart = tl.reshape(tile, (1, PLACES, 1, ROWS, THREADS))
        repeated = tl.broadcast_to(apart, (WHOLE, PLACES, EACH, ROWS, THREADS))
        tile = tl.reshape(repeated, (WHOLE * PLACES * EACH, ROWS, THREADS))
    return tile


@triton.jit
def clamp(index: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """For an index taken STEP at a time. Past the end it names the last again, so no mask is needed."""
    if COUNT % STEP != 0:
        index = tl.minimum(index, COUNT - 1)
    return index
