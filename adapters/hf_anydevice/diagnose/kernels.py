"""Random matrices in the formats that people download, and which rung of the ladder decodes each here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend, probes
from ..kernels import ladder
from ..memory.packed.bands import Band
from ..memory.packed.formats import Awq, Format, Gptq, Scaled

Sample = tuple[Format, dict[str, Tensor]]
_ROWS, _COLUMNS = 512, 1024


class Noise:
    """Parts on the CPU, from a generator of its own. The scales give weights of the usual size."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def words(self, *shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=self._generator)

    def bytes(self, rows: int, columns: int) -> Tensor:
        return self.words(rows, columns // 4).view(torch.uint8)

    def scales(self, *shape: int, bits: int = 4, dtype: torch.dtype = torch.float16) -> Tensor:
        return ((1 + torch.rand(shape, generator=self._generator)) * 0.05 / 2**bits).to(dtype)


def mlx(noise: Noise, rows: int, columns: int, bits: int = 4) -> Sample:
    scales = noise.scales(rows, columns // 64, bits=bits)
    parts = {"codes": noise.words(rows, columns * bits // 32), "scales": scales}
    return Scaled(rows, columns, bits, (1, 64)), parts | {"offsets": scales * (1 - 2**bits) / 2}


def _by_column(noise: Noise, rows: int, columns: int, is_awq: bool) -> Sample:
    codes = noise.words(columns, rows // 8) if is_awq else noise.words(columns // 8, rows)
    groups = {"zeros": noise.words(columns // 128, rows // 8), "scales": noise.scales(columns // 128, rows)}
    form = Awq(rows, columns, 128) if is_awq else Gptq(rows, columns, 4, 128, 1, is_reordered=False)
    return form, {"codes": codes, **groups}


def _compressed(noise: Noise, rows: int, columns: int) -> Sample:
    parts = {"codes": noise.words(rows, columns // 8), "scales": noise.scales(rows, columns // 128)}
    return Scaled(rows, columns, 4, (1, 128), zero=8), parts


def _int8(noise: Noise, rows: int, columns: int) -> Sample:
    parts = {"codes": noise.bytes(rows, columns).view(torch.int8), "scales": noise.scales(rows, 1, bits=8)}
    return Scaled(rows, columns, 8, (1, columns), "int8"), parts


def _fp8(noise: Noise, rows: int, columns: int) -> Sample:
    scales = noise.scales(rows // 128, columns // 128, bits=8, dtype=torch.float32)
    parts = {"codes": noise.bytes(rows, columns) & 0xFE, "scales": scales}  # each NaN has its lowest bit set
    return Scaled(rows, columns, 8, (128, 128), "float8_e4m3fn"), parts


def _mxfp4(noise: Noise, rows: int, columns: int) -> Sample:
    parts = {"codes": noise.bytes(rows, columns // 2), "scales": noise.bytes(rows, columns // 32) % 4 + 119}
    return Scaled(rows, columns, 4, (1, 32), "e2m1", "e8m0"), parts


def _nf4(noise: Noise, rows: int, columns: int) -> Sample:
    import bitsandbytes  # noqa: F401 (plain torch expands this format by its operators)

    from ..memory.packed.four_bits import FourBits

    scales = noise.scales(rows * columns // 64, bits=0, dtype=torch.float32)
    parts = {"codes": noise.bytes(rows, columns // 2).flatten(), "scales": scales}
    return FourBits(rows, columns, "nf4", has_packed_scales=False), parts


def _gguf(noise: Noise, rows: int, columns: int, number: int, scales_at: tuple[int, ...]) -> Sample:
    from ..memory.packed.ggml import BLOCKS, Ggml

    values, size = BLOCKS[number]
    blocks = noise.bytes(rows, columns // values * size).view(rows, -1, size)
    for start in scales_at:
        blocks[..., start : start + 2] = noise.scales(*blocks.shape[:2], 1, bits=8).view(torch.uint8)
    return Ggml(rows, columns, number), {"codes": blocks.flatten(1)}


FORMATS: dict[str, Callable[[Noise, int, int], Sample]] = {
    "MLX 4-bit": mlx,
    "MLX 8-bit": functools.partial(mlx, bits=8),
    "AWQ": functools.partial(_by_column, is_awq=True),
    "GPTQ": functools.partial(_by_column, is_awq=False),
    "compressed-tensors 4-bit": _compressed,
    "compressed-tensors int8": _int8,
    "FP8": _fp8,
    "MXFP4": _mxfp4,
    "NF4": _nf4,
    "Q4_0": functools.partial(_gguf, number=2, scales_at=(0,)),
    "Q8_0": functools.partial(_gguf, number=8, scales_at=(0,)),
    "Q4_K": functools.partial(_gguf, number=12, scales_at=(0, 2)),
    "Q5_K": functools.partial(_gguf, number=13, scales_at=(0, 2)),
    "Q6_K": functools.partial(_gguf, number=14, scales_at=(208,)),
}


def half_precision(device: torch.device) -> torch.dtype:
    """bfloat16, or the nearest type that the device has."""
    return next(
        (one for one in (torch.bfloat16, torch.float16) if probes.multiplies(device, one)), torch.float32
    )


def may_have_kernels(backend: Backend) -> bool:
    """A plug-in without Triton has none at all, and may not even hold the parts."""
    return backend.is_known_upstream or backend.kernel_language() is not None


def survey(backend: Backend, device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each format: the "rung" that decodes a token, and the "verdicts" of those that were tried."""
    if not may_have_kernels(backend):
        return
    dtype = half_precision(device)
    for name, make in FORMATS.items():
        try:
            form, parts = make(Noise(), _ROWS, _COLUMNS)
        except ImportError:  # then no model in this format stays packed either
            continue
        band = Band(form, {role: part.to(device) for role, part in parts.items()}, _ROWS * _COLUMNS)
        rung, verdicts = band.choose("product", dtype, 1) or ladder.NO_KERNEL
        yield name, {"rung": rung.name, "verdicts": {tried: one.value for tried, one in verdicts.items()}}
