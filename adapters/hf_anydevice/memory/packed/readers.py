"""Finds the quantized matrices among a checkpoint's tensors, and checks them against its configuration.

Each reader moves what it understands from `checkpoint.plain` to `checkpoint.matrices`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .files import FLOATS, Block, Checkpoint, Entry, Stored, Unreadable, Unserved
from .formats import Awq, Floats, Gptq, Scaled

Settings = Mapping[str, Any]

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_BYTE_SCALES = (torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))
# Activations and the cache are not quantized here, as in any model that transformers expands.
_OF_ACTIVATIONS = (
    *(
        f".{side}_{part}"
        for side in ("input", "output", "q", "k", "v", "kv")
        for part in ("scale", "zero_point")
    ),
    "activation_scale",
)


def require(tensor: str, option: str, value: Any, served: Collection[Any]) -> Any:
    """The value of an option, with case and spaces ignored."""
    value = getattr(value, "value", value)
    value = value.strip().lower() if isinstance(value, str) else value
    if value not in served:
        choices = ", ".join(map(repr, served))
        raise Unserved(f"{tensor} is stored with {option}={value!r}, and only {choices} can be read.")
    return value


def sides(entry: Entry, most: int = 2, least: int = 2) -> tuple[int, ...]:
    if not least <= len(entry.shape) <= most or 0 in entry.shape:
        raise Unreadable(f"{entry.name} has the shape {list(entry.shape)}, which is not that of a matrix.")
    return entry.shape


def group_size(tensor: str, size: Any, columns: int) -> int:
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise Unreadable(f"{tensor} is stored with group_size={size!r}, which is neither a size nor -1.")
    return columns if size == -1 else size


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _table(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def gptq(checkpoint: Checkpoint, settings: Settings) -> None:
    for layer in checkpoint.layers_with(".qweight", ".qzeros"):
        codes, own = checkpoint.take(f"{layer}.qweight"), _with_overrides(layer, settings)
        version = own.get("checkpoint_format") or own.get("format") or "gptq"
        version = "marlin" if own.get("is_marlin_format") else version
        zero_bias = int(require(codes.name, "checkpoint_format", version, ("gptq", "gptq_v2")) == "gptq")
        bits = require(codes.name, "bits", own.get("bits"), (2, 3, 4, 8))
        require(codes.name, "rotation", own.get("rotation"), (None,))
        words, rows = sides(codes)
        columns = words * 32 // bits
        size = group_size(codes.name, own.get("group_size", 128), columns)
        groups = math.ceil(columns / size)
        parts = {
            "codes": codes.expect((words, rows), torch.int32),
            "zeros": checkpoint.take(f"{layer}.qzeros").expect((groups, _words(rows, bits)), torch.int32),
            "scales": checkpoint.take(f"{layer}.scales").expect((groups, rows), *FLOATS),
        }
        is_reordered = bool(own.get("desc_act"))
        if is_reordered or f"{layer}.g_idx" in checkpoint.plain:
            parts["groups"] = checkpoint.take(f"{layer}.g_idx").expect((columns,), torch.int32, torch.int64)
            is_reordered |= _is_reordered(parts["groups"], size, groups)
        form = Gptq(rows, columns, bits, size, zero_bias, is_reordered)
        checkpoint.matrices.append(Stored(f"{layer}.weight", [Block(form, parts)]))


def _with_overrides(layer: str, settings: Settings) -> Settings:
    """GPTQModel's settings for single layers. The first pattern that matches counts."""
    for pattern, own in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), layer):
            return {**settings, **own}
    return settings


def _is_reordered(table: Entry, size: int, groups: int) -> bool:
    numbers = table.read()
    if numbers.min() < 0 or numbers.max() >= groups:
        raise Unreadable(f"{table.name} names a group outside of the layer's {groups}.")
    return bool((numbers != torch.arange(len(numbers)) // size).any())


def awq(checkpoint: Checkpoint, settings: Settings) -> None:
    for layer in checkpoint.layers_with(".qweight", ".qzeros"):
        codes, own = checkpoint.take(f"{layer}.qweight"), _with_overrides(layer, settings)
        for option in ("version", "format", "checkpoint_format"):
            require(codes.name, option, own.get(option) or "gemm", ("gemm",))
        require(codes.name, "bits", own.get("bits", own.get("w_bit", 4)), (4,))
        columns, words = sides(codes)
        size = group_size(codes.name, own.get("group_size", own.get("q_group_size", 128)), columns)
        groups = math.ceil(columns / size)
        parts = {
            "codes": codes.expect((columns, words), torch.int32),
            "zeros": checkpoint.take(f"{layer}.qzeros").expect((groups, words), torch.int32),
            "scales": checkpoint.take(f"{layer}.scales").expect((groups, 8 * words), *FLOATS),
        }
        checkpoint.matrices.append(Stored(f"{layer}.weight", [Block(Awq(8 * words, columns, size), parts)]))
    for layer in checkpoint.layers_with(".scales"):
        raise Unserved(f"{layer}.scales rescales an activation, which only AWQ's own package can do.")


def compressed_tensors(checkpoint: Checkpoint, settings: Settings) -> None:
    layers = checkpoint.layers_with(".weight_packed", ".weight_scale")
    first = f"{layers[0]}.weight" if layers else "the checkpoint"
    if not layers:
        raise Unserved("the checkpoint has no tensor that is named weight_scale or weight_packed.")
    require(first, "quantization_status", settings.get("quantization_status"), ("compressed", "frozen"))
    require(
        first, "sparsity_config", (settings.get("sparsity_config") or {}).get("format", "dense"), ("dense",)
    )
    for option in ("transform_config", "moe_sparsity_config"):
        if settings.get(option):
            raise Unserved(
                f"{first} is stored with a {option}, which only compressed-tensors itself can apply."
            )
    for layer in layers:
        checkpoint.matrices.append(_compressed(checkpoint, layer, settings))
    checkpoint.set_aside(".weight_shape", *_OF_ACTIVATIONS)


def _scheme(layer: str, settings: Settings) -> Settings:
    """As in compressed-tensors, a layer's name counts before a pattern, and that before its class."""
    groups = [one for one in (settings.get("config_groups") or {}).values() if isinstance(one, Mapping)]
    targets = [(target, group) for group in groups if group.get("weights") for target in group["targets"]]
    kind = "Embedding" if re.search(r"embed|wte$", layer.rpartition(".")[2]) else "Linear"
    matches = [
        *(group for target, group in targets if target == layer),
        *(group for target, group in sorted(targets, key=lambda pair: pair[0]) if _matches(target, layer)),
        *(group for target, group in targets if target == kind),
    ]
    if not matches and len(groups) != 1:
        raise Unserved(f"{layer}.weight is quantized, but no group in config_groups names it.")
    return (matches or groups)[0]


def _matches(target: str, layer: str) -> bool:
    return target.startswith("re:") and re.match(target.removeprefix("re:"), layer) is not None


def _compressed(checkpoint: Checkpoint, layer: str, settings: Settings) -> Stored:
    name, scheme = f"{layer}.weight", _scheme(layer, settings)
    own = scheme.get("weights") or {}
    layouts = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    layout = require(name, "format", scheme.get("format") or settings.get("format"), layouts)
    is_float = require(name, "type", own.get("type", "int"), ("int", "float")) == "float"
    bits = require(name, "num_bits", own.get("num_bits", 8), (8,) if is_float else range(1, 9))
    if is_packed := layout == "pack-quantized":
        shape = checkpoint.take(f"{name}_shape").expect((2,), torch.int32, torch.int64)
        checkpoint.extras[shape.name] = shape
        rows, columns = shape.read().tolist()
        codes = checkpoint.take(f"{name}_packed").expect((rows, _words(columns, bits)), torch.int32)
    else:
        rows, columns = sides(codes := checkpoint.take(name))
        codes.expect((rows, columns), *(FLOAT8 if is_float else [torch.int8]))

    size = own.get("group_size")
    strategy = own.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    strategy = require(name, "strategy", strategy, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        height, width = (group_size(name, side, columns) for side in own.get("block_structure") or (0, 0))
    else:
        height = rows if strategy == "tensor" else 1
        width = group_size(name, size, columns) if strategy == "group" else columns
    grid = (math.ceil(rows / height), math.ceil(columns / width))
    scales = checkpoint.take(f"{name}_scale")
    is_one_number = grid == (1, 1) and math.prod(scales.shape) == 1
    parts = {"codes": codes, "scales": scales.expect(scales.shape if is_one_number else grid, *FLOATS)}

    zero = 2 ** (bits - 1) if is_packed else 0
    if own.get("symmetric", True):
        _set_aside_zeros(checkpoint, f"{name}_zero_point")
    elif is_packed and strategy in ("channel", "group"):
        zero = 0  # the zero points are stored with the same shift as the codes
        parts["zeros"] = checkpoint.take(f"{name}_zero_point").expect(
            (_words(rows, bits), grid[1]), torch.int32
        )
    else:
        parts["zeros"] = checkpoint.take(f"{name}_zero_point").expect(scales.shape, torch.int8)
    if f"{name}_g_idx" in checkpoint.plain or own.get("actorder") in (True, "group", "dynamic"):
        parts["groups"] = checkpoint.take(f"{name}_g_idx").expect((columns,), torch.int32, torch.int64)
        _is_reordered(parts["groups"], width, grid[1])
    table = None if is_packed else _table(codes.dtype)
    form = Scaled(rows, columns, bits if is_packed else 8, (height, width), table, zero=zero)
    return Stored(name, [Block(form, parts)], has_output_rows=False)


def _set_aside_zeros(checkpoint: Checkpoint, name: str) -> None:
    """Older releases stored zero points for symmetric weights too."""
    if name in checkpoint.plain:
        checkpoint.extras[name] = zeros = checkpoint.take(name)
        if zeros.read().float().any():
            raise Unreadable(f"{name} is not zero, although the configuration says symmetric=true.")


def fp8(checkpoint: Checkpoint, settings: Settings) -> None:
    """An int8 tensor holds pairs of 4-bit floats, as DeepSeek's experts do."""
    for name, codes in list(checkpoint.plain.items()):
        if codes.dtype not in (*FLOAT8, torch.int8) or len(codes.shape) < 2:
            continue
        layer = name.removesuffix(".weight")
        others = [f"{layer}.{end}" for end in ("weight_scale", "qscale_weight", "scale_weight")]
        if other := next(filter(checkpoint.plain.__contains__, others), None):
            raise Unserved(f"{other} is a kind of scale that cannot be read.")
        scales = checkpoint.take(
            f"{layer}.scale" if f"{layer}.scale" in checkpoint.plain else f"{name}_scale_inv"
        )
        *stack, rows, columns = sides(checkpoint.take(name), most=3)
        bits, table = (4, "e2m1") if codes.dtype == torch.int8 else (8, _table(codes.dtype))
        columns = columns * 8 // bits
        block = _fp8_block(scales, len(stack), (rows, columns), settings.get("weight_block_size"), bits)
        form = Scaled(rows, columns, bits, block, table, "e8m0" if scales.dtype in _BYTE_SCALES else None)
        is_one_each = form.grid == (1, 1) and math.prod(scales.shape) == math.prod(stack)
        scales.expect(scales.shape if is_one_each else (*stack, *form.grid), *FLOATS, *_BYTE_SCALES)
        blocks = [Block(form, {"codes": codes, "scales": scales})]
        checkpoint.matrices.append(Stored(name, blocks, tuple(stack), has_output_rows=False))
    checkpoint.set_aside(*_OF_ACTIVATIONS)


def _fp8_block(
    scales: Entry, depth: int, shape: tuple[int, int], declared: Any, bits: int
) -> tuple[int, int]:
    """The declared block if it gives this grid of scales. transformers goes by the grid alone."""
    grid = scales.shape[-2:] if len(scales.shape) == depth + 2 else (1, 1)
    if declared and bits == 8:
        is_declared = all(
            math.ceil(side / step) == count for side, step, count in zip(shape, declared, grid, strict=True)
        )
        if is_declared:
            return declared[0], declared[1]
        if grid != (1, 1):
            raise Unserved(
                f"{scales.name} has the shape {list(scales.shape)}, which does not fit blocks of {declared}."
            )
    if 0 in grid or shape[0] % grid[0] or shape[1] % grid[1]:
        raise Unreadable(
            f"{scales.name} has the shape {list(scales.shape)}, which does not divide {list(shape)}."
        )
    return shape[0] // grid[0], shape[1] // grid[1]


def mxfp4(checkpoint: Checkpoint, _: Settings) -> None:
    for name in checkpoint.layers_with("_blocks", "_scales"):
        codes = checkpoint.take(f"{name}_blocks")
        experts, rows, groups, _pairs = sides(codes, most=4, least=4)
        parts = {
            "codes": codes.expect((experts, rows, groups, 16), torch.uint8),
            "scales": checkpoint.take(f"{name}_scales").expect((experts, rows, groups), torch.uint8),
        }
        form = Scaled(rows, 32 * groups, 4, (1, 32), "e2m1", "e8m0")
        checkpoint.matrices.append(Stored(name, [Block(form, parts)], (experts,)))


def float8(checkpoint: Checkpoint, _: Settings) -> None:
    """Plain float8, with no scales and no configuration."""
    for name, codes in list(checkpoint.plain.items()):
        if codes.dtype in FLOAT8 and len(codes.shape) == 2:
            form = Floats(codes.shape[0], codes.shape[1], _table(codes.dtype))
            blocks = [Block(form, {"codes": checkpoint.take(name)})]
            checkpoint.matrices.append(Stored(name, blocks, has_output_rows=False))
