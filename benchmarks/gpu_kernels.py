"""The Triton kernels on an 8B model's matrices, on an NVIDIA or AMD GPU. It needs only torch and its Triton.

Exits 1 when a product is wrong or a goal is missed. With no GPU it compiles the kernels for several cards,
and reports their registers. TRITON_INTERPRET=1 runs it at a tiny size on the CPU, only to try this script.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import triton
import triton.testing
from torch import Tensor

# A borrowed machine need not install the package.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("adapters", "tests/kernels")]

from hf_anydevice.kernels import triton as kernels
from hf_anydevice.kernels.encoding import Encoding, Family, Parts
from hf_anydevice.kernels.triton._layout import GGUF
from hf_anydevice.kernels.triton._plan import Tiling
from hf_anydevice.memory.packed.formats import Awq, Format, Gptq, Scaled

SHARE_GOAL, RATIO_GOAL = 0.7, 2.5
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda" if torch.cuda.is_available() else "meta"
# Llama 3 8B: the rows and columns of each matrix, and how many of it a token reads.
MATRICES = {(4096, 4096): 64, (1024, 4096): 64, (14336, 4096): 64, (4096, 14336): 32, (128256, 4096): 1}
# Copies of a matrix are read in turn until they come to this many bytes, which no cache holds.
COLD_BYTES = 2**30
if IS_INTERPRETED:
    MATRICES, COLD_BYTES = {(16, 256): 1}, 2**12

# The format is None where plain torch would need another library to expand it.
Matrix = tuple[Encoding, Parts, Format | None]


def _bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


def _words(rows: int, count: int) -> Tensor:
    return _bytes(rows, 4 * count).view(torch.int32)


def _scales(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return ((1 + torch.rand(shape, device=DEVICE)) / 1024).to(dtype)


def _of(form: Scaled | Gptq | Awq, **parts: Tensor) -> Matrix:
    return form.encoding(), parts, form


def _mlx(rows: int, columns: int, bits: int) -> Matrix:
    scales = _scales(rows, columns // 64, dtype=torch.bfloat16)
    codes, offsets = _words(rows, columns * bits // 32), scales * -(2 ** (bits - 1))
    return _of(Scaled(rows, columns, bits, (1, 64)), codes=codes, scales=scales, offsets=offsets)


def _compressed(rows: int, columns: int) -> Matrix:
    codes, scales = _words(rows, columns // 8), _scales(rows, columns // 128, dtype=torch.bfloat16)
    return _of(Scaled(rows, columns, 4, (1, 128), zero=8), codes=codes, scales=scales)


def _gptq(rows: int, columns: int, is_reordered: bool) -> Matrix:
    parts = {"zeros": _words(columns // 128, rows // 8), "scales": _scales(columns // 128, rows)}
    if is_reordered:
        parts["groups"] = (torch.randperm(columns) // 128).int().to(DEVICE)
    return _of(Gptq(rows, columns, 4, 128, 1, is_reordered), codes=_words(columns // 8, rows), **parts)


def _awq(rows: int, columns: int) -> Matrix:
    parts = {"zeros": _words(columns // 128, rows // 8), "scales": _scales(columns // 128, rows)}
    return _of(Awq(rows, columns, 128), codes=_words(columns, rows // 8), **parts)


def _gguf(rows: int, columns: int, family: Family, halves: tuple[int, ...]) -> Matrix:
    blocks = _bytes(rows, columns // GGUF[family].columns, GGUF[family].size)
    for start in halves:
        blocks[..., start : start + 2] = _scales(*blocks.shape[:2], 1).view(torch.uint8)
    return Encoding(family, rows, columns), {"codes": blocks.flatten(1)}, None


def _nf4(rows: int, columns: int) -> Matrix:
    parts = {
        "codes": _bytes(rows * columns // 2),
        "scales": _scales(rows * columns // 64, dtype=torch.float32),
    }
    return Encoding("nf4", rows, columns, 4, (1, 64)), parts, None


def _mxfp4(rows: int, columns: int) -> Matrix:
    codes, scales = _bytes(rows, columns // 2), _bytes(rows, columns // 32) % 4 + 118
    return _of(Scaled(rows, columns, 4, (1, 32), "e2m1", "e8m0"), codes=codes, scales=scales)


def _fp8(rows: int, columns: int) -> Matrix:
    codes = _bytes(rows, columns) & 0xF7  # without NaN
    scales = _scales(math.ceil(rows / 128), columns // 128, dtype=torch.float32)
    return _of(Scaled(rows, columns, 8, (128, 128), "float8_e4m3fn"), codes=codes, scales=scales)


FORMATS: dict[str, Callable[[int, int], Matrix]] = {
    "MLX-4": functools.partial(_mlx, bits=4),
    "compressed-4": _compressed,
    "GPTQ": functools.partial(_gptq, is_reordered=False),
    "GPTQ-act-order": functools.partial(_gptq, is_reordered=True),
    "AWQ": _awq,
    "Q4_0": functools.partial(_gguf, family="q4_0", halves=(0,)),
    "Q4_K": functools.partial(_gguf, family="q4_k", halves=(0, 2)),
    "NF4": _nf4,
    "MXFP4": _mxfp4,
    "Q5_K": functools.partial(_gguf, family="q5_k", halves=(0, 2)),
    "Q6_K": functools.partial(_gguf, family="q6_k", halves=(208,)),
    "Q8_0": functools.partial(_gguf, family="q8_0", halves=(0,)),
    "MLX-8": functools.partial(_mlx, bits=8),
    "FP8": _fp8,
}


def size(parts: Parts) -> int:
    return sum(part.nbytes for part in parts.values())


def seconds(call: Callable[[], object]) -> float:
    """On a GPU the calls are replayed as a graph, so Python's share is left out."""
    if not IS_INTERPRETED:
        torch.cuda.synchronize()  # the graph has a stream of its own
        return triton.testing.do_bench_cudagraph(call, return_mode="median") / 1000
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cold_seconds(call: Callable[[Parts], object], parts: Parts) -> float:
    count = math.ceil(COLD_BYTES / size(parts))
    copies = [{role: part.clone() for role, part in parts.items()} for _ in range(count)]
    return seconds(lambda: [call(copy) for copy in copies]) / count


def bandwidth() -> float:
    """The better of copying and summing, in bytes a second."""
    source = torch.rand(COLD_BYTES // 4, device=DEVICE)
    target = torch.empty_like(source)
    return max(2 * COLD_BYTES / seconds(lambda: target.copy_(source)), COLD_BYTES / seconds(source.sum))


def inputs(count: int, columns: int) -> Tensor:
    return torch.randn(count, columns, device=DEVICE).bfloat16()


def dense_seconds(rows: int, columns: int, count: int) -> float:
    given = inputs(count, columns)
    return cold_seconds(lambda parts: given @ parts["weight"].T, {"weight": inputs(rows, columns)})


def int4pack_seconds(rows: int, columns: int, count: int) -> float:
    """NaN where torch has no such kernel for the card."""
    given, scales = inputs(count, columns), _scales(columns // 128, rows, 2, dtype=torch.bfloat16)
    try:
        parts = {"codes": torch._convert_weight_to_int4pack(_bytes(rows, columns // 2), 8), "scales": scales}
        torch._weight_int4pack_mm(given, parts["codes"], 128, scales)
    except RuntimeError:
        return math.nan
    return cold_seconds(lambda one: torch._weight_int4pack_mm(given, one["codes"], 128, one["scales"]), parts)


def our_seconds(matrix: Matrix, count: int, tiling: Tiling | None = None) -> float:
    """NaN if the last rows are wrong: by plain torch, or else by the kernel that expands."""
    encoding, parts, form = matrix
    given, last = inputs(count, encoding.columns), slice(max(0, encoding.rows - 256), encoding.rows)
    values = form.expand(parts, last) if form else kernels.expand(encoding, parts, last, torch.float32)
    expected = given.float() @ values.T
    found = kernels.product(given, encoding, parts, None, None, tiling)[:, last]
    if not torch.allclose(found.float(), expected, rtol=0.01, atol=0.01 * float(expected.abs().mean())):
        return math.nan
    return cold_seconds(lambda copy: kernels.product(given, encoding, copy, None, None, tiling), parts)


def launch_seconds(matrix: Matrix) -> float:
    """What a call takes of the host. Outside a graph, no matrix is multiplied sooner than this."""
    encoding, parts, _ = matrix
    given, times = inputs(1, encoding.columns), []
    for _ in range(3 if IS_INTERPRETED else 101):
        start = time.perf_counter()
        kernels.product(given, encoding, parts, None, None)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def for_a_token(each: list[float]) -> float:
    return sum(one * uses for one, uses in zip(each, MATRICES.values(), strict=True))


def measure(names: list[str], count: int) -> bool:
    limit, are_met = bandwidth(), True
    print(f"Measured bandwidth: {limit / 1e9:.4g} GB/s. Inputs at a time: {count}, in bfloat16.")
    print(
        f"Goals for a token's matrices: {SHARE_GOAL:.0%} of that, and in 4 bits {RATIO_GOAL} times bfloat16."
    )
    shapes = "".join(f"{f'{rows}x{columns}':>13}" for rows, columns in MATRICES)
    print(f"{'microseconds':20}{shapes}{'share':>8}{'ratio':>8}")
    values = [float(rows * columns) for rows, columns in MATRICES]
    dense = [dense_seconds(*shape, count) for shape in MATRICES]

    def report(name: str, times: list[float], sizes: list[float], end: str = "\n") -> tuple[float, float]:
        share, ratio = (
            for_a_token(sizes) / for_a_token(times) / limit,
            for_a_token(dense) / for_a_token(times),
        )
        print(f"{name:20}{''.join(f'{one * 1e6:13.1f}' for one in times)}{share:8.0%}{ratio:8.2f}", end=end)
        return share, ratio

    report("bfloat16", dense, [2 * one for one in values])
    int4pack = [int4pack_seconds(*shape, count) for shape in MATRICES]
    report("_weight_int4pack_mm", int4pack, [(1 / 2 + 4 / 128) * one for one in values])
    for name in names:
        matrices = [FORMATS[name](*shape) for shape in MATRICES]
        times, sizes = (
            [our_seconds(one, count) for one in matrices],
            [float(size(one[1])) for one in matrices],
        )
        share, ratio = report(name, times, sizes, end="")
        has_four_bits = sizes[0] / values[0] < 5 / 8
        is_right = not math.isnan(share)
        is_fast = IS_INTERPRETED or (share >= SHARE_GOAL and (ratio >= RATIO_GOAL or not has_four_bits))
        print("  WRONG" if not is_right else "  right" if is_fast else "  right, goal MISSED", flush=True)
        are_met &= is_right and is_fast
    smallest = FORMATS[names[0]](*min(MATRICES))
    print(f"A launch takes {launch_seconds(smallest) * 1e6:.0f} microseconds of Python besides.")
    return are_met


def tilings(family: Family) -> Iterator[Tiling]:
    if family in ("gptq", "awq"):
        choices = itertools.product([8] if family == "awq" else [2, 4], (16, 32, 64, 128), (2, 4, 8, 16))
    else:
        choices = itertools.product((1, 2, 4, 8), (32, 64, 128, 256), [1])
    return (Tiling(own, runs, across) for own, runs, across in choices if 32 <= runs * across <= 1024)


def sweep(names: list[str], count: int) -> bool:
    """The choice that ships is `product_tiling`, in kernels/triton/_plan.py."""
    are_right = True
    for name in names:
        matrices = [FORMATS[name](*shape) for shape in MATRICES]
        print(f"{name}: microseconds for {', '.join(map(str, MATRICES))}, and for a token")
        for tiling in itertools.islice(
            (None, *tilings(matrices[0][0].family)), 3 if IS_INTERPRETED else None
        ):
            times = [our_seconds(matrix, count, tiling) for matrix in matrices]
            cells = "".join(f"{one * 1e6:12.1f}" for one in (*times, for_a_token(times)))
            print(f"  {tiling or 'as shipped'!s:38}{cells}", flush=True)
            are_right &= not any(map(math.isnan, times))
    return are_right


def compile_only(names: list[str], targets: list[str] | None) -> bool:
    from triton_builds import TARGETS, build

    targets, are_met = targets or list(TARGETS), True
    if unknown := set(targets) - set(TARGETS):
        raise SystemExit(f"{', '.join(unknown)} is none of the targets {', '.join(TARGETS)}.")
    print("No GPU was found, so no speed is measured. Registers (and spills) of the product, at 4096x4096:")
    print(f"{'':16}{''.join(f'{target:>10}' for target in targets)}")
    for name in names:
        encoding, parts, _ = FORMATS[name](4096, 4096)
        call = functools.partial(kernels.product, inputs(1, 4096), encoding, parts, None, None)
        builds = [build(target, call) for target in targets]
        cells = "".join(f"{one.registers} ({one.spills})".rjust(10) for one in builds)
        print(f"{name:16}{cells}", flush=True)
        are_met &= not any(one.spills or one.scratch for one in builds)
    return are_met


def main() -> int:
    def spelled(name: str) -> str:
        return {known.lower(): known for known in FORMATS}.get(name.strip().lower(), name)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", type=spelled, choices=FORMATS, help="all by default")
    parser.add_argument("--inputs", type=int, default=1, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--sweep", action="store_true", help="time other tilings, about 80 builds a format")
    parser.add_argument("--target", action="append", help="with no GPU, compile only for this card")
    options = parser.parse_args()
    names = options.format or list(FORMATS)
    if DEVICE == "meta":
        return int(not compile_only(names, options.target))
    place = (
        "Triton's interpreter: these times are no speed" if IS_INTERPRETED else torch.cuda.get_device_name()
    )
    print(f"{place}. torch {torch.__version__}, Triton {triton.__version__}.")
    torch.manual_seed(0)
    return int(not (sweep if options.sweep else measure)(names, options.inputs))


if __name__ == "__main__":
    sys.exit(main())
