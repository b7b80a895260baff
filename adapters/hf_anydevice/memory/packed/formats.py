"""FP8 and MXFP4 as packed weights. The arithmetic that expands them is transformers' own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.quantizers.quantizers_utils import should_convert_module

from ...patching import Original, Patcher
from .weight import Matrix, packed

# Elements expanded at a time, since each takes 12 bytes on the way.
_PIECE = 2**22


def _grid(scales: Tensor) -> torch.Size:
    return scales.shape[-2:] if scales.ndim >= 2 else torch.Size((1, 1))


def _is_fp8(values: Tensor, scales: Tensor) -> bool:
    """With a scale for each block of each matrix. Any other layout is left to transformers."""
    is_scaled = values.ndim >= 2 and scales.numel() == (values.shape[:-2] + _grid(scales)).numel()
    sides = zip(values.shape[-2:], _grid(scales), strict=False)
    return "float8" in str(values.dtype) and is_scaled and all(side % blocks == 0 for side, blocks in sides)


def _pack_fp8(dequantize: Original, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # Several devices cannot compute with float8, so it is kept as bytes and looked up.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(values.dtype).float().to(values.device)
    codes = values.view(torch.uint8).reshape(-1, *values.shape[-2:])
    scales = (scales.view(torch.uint8) if scales.element_size() == 1 else scales).reshape(-1, *_grid(scales))
    make = functools.partial(_expand_fp8, dequantize, dtype)
    matrices = [Matrix(make, (*pair, table)) for pair in zip(codes, scales, strict=True)]
    return packed(matrices, values.shape, dtype, values.device)


def _expand_fp8(
    dequantize: Original, dtype: torch.dtype, codes: Tensor, scales: Tensor, table: Tensor
) -> Tensor:
    whole = torch.empty_like(codes, dtype=dtype)
    by_row = scales.unsqueeze(1).expand(-1, len(codes) // len(scales), -1).flatten(0, 1)
    rows = max(1, _PIECE // codes.shape[1])
    for start in range(0, len(codes), rows):
        piece = slice(start, start + rows)
        values = table.index_select(0, codes[piece].flatten().int()).view_as(codes[piece])
        whole[piece] = dequantize(values, by_row[piece], output_dtype=dtype)
    return whole


def _load_fp8(stays_packed: Callable[[Any], bool], patch: Patcher) -> None:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    @patch.around(Fp8Dequantize, "_dequantize_one")
    def pack(original: Original, self: Any, values: Any, scales: Any, output_dtype: Any) -> Any:
        dequantize = functools.partial(original, self)
        if output_dtype and stays_packed(self.hf_quantizer) and _is_fp8(values, scales):
            return _pack_fp8(dequantize, values, scales, output_dtype)
        return dequantize(values, scales, output_dtype=output_dtype)


def _fp8_bytes(quantizer: Any, model: Any, name: str, weight: Tensor) -> float | None:
    owner = name.rpartition(".")[0]
    is_matrix = weight.ndim == 2 and isinstance(model.get_submodule(owner), torch.nn.Linear)
    is_experts = weight.ndim == 3 and owner.endswith("experts")
    is_quantized = should_convert_module(owner, quantizer.modules_to_not_convert)
    return 1 if (is_matrix or is_experts) and is_quantized else None


def _load_mxfp4(stays_packed: Callable[[Any], bool], patch: Patcher) -> None:
    from transformers.integrations.mxfp4 import Mxfp4Dequantize, convert_moe_packed_tensors

    @patch.around(Mxfp4Dequantize, "convert")
    def pack(original: Original, self: Any, inputs: dict[str, Any], **options: Any) -> Any:
        if not stays_packed(self.hf_quantizer):
            return original(self, inputs, **options)
        name = options["full_layer_name"]
        parts = (inputs[f"{name.rpartition('.')[2]}_{part}"] for part in ("blocks", "scales"))
        blocks, scales = (part[0] if isinstance(part, list) else part for part in parts)
        expanded = options["model"].get_parameter(name)
        make = functools.partial(convert_moe_packed_tensors, dtype=expanded.dtype)
        matrices = [Matrix(make, pair) for pair in zip(blocks.split(1), scales.split(1), strict=True)]
        shape = (len(blocks), 2 * blocks.shape[2:].numel(), blocks.shape[1])
        return {name: packed(matrices, shape, expanded.dtype, blocks.device)}


def _mxfp4_bytes(quantizer: Any, model: Any, name: str, weight: Tensor) -> float | None:
    return 17 / 32 if name.endswith(("experts.gate_up_proj", "experts.down_proj")) else None


class Format(NamedTuple):
    take_over_loading: Callable[[Callable[[Any], bool], Patcher], None]
    # The bytes for each element of a parameter, if it is one that stays packed.
    element_size: Callable[[Any, Any, str, Tensor], float | None]


FORMATS = {"FP8": Format(_load_fp8, _fp8_bytes), "MXFP4": Format(_load_mxfp4, _mxfp4_bytes)}
