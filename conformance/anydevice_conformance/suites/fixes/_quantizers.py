"""Writes a model in the integer formats, by plain rounding.

Each writer also gives the model the values that its file now stands for, so the model is the oracle.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
_PROJECTION = re.compile(r".*(_proj|\.w[123]|_fc|c_attn)\.weight")


def _stream(codes: Tensor, bits: int) -> Tensor:
    """The last dimension as one stream of bits, in 32-bit words."""
    planes = numpy.unpackbits(codes.byte().numpy()[..., None], axis=-1, count=bits, bitorder="little")
    data = numpy.packbits(planes.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")
    return torch.from_numpy(numpy.ascontiguousarray(data)).view(torch.int32)


def _round(weight: Tensor, bits: int, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, scales, zero points, and the values that they stand for."""
    groups, top = weight.float().unflatten(-1, (-1, size)), 2**bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True)
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = (-low / scales).round().clamp(0, top)
    codes = (groups / scales + zeros).round().clamp(0, top)
    return codes.flatten(-2), scales[..., 0], zeros[..., 0], ((codes - zeros) * scales).flatten(-2)


def rewrite(
    model: Any, folder: Path, convert: Callable[[str, Tensor], tuple[Tensors, Tensor]], **declared: Any
) -> Path:
    """`convert` gives the tensors that replace one of the file's, and the value that they stand for."""
    model.save_pretrained(folder)
    path, values = folder / "model.safetensors", {}
    stored: Tensors = {}
    for name, weight in load_file(path).items():
        parts, values[name] = convert(name, weight)
        stored |= {key: part.contiguous().clone() for key, part in parts.items()}
    rounded = type(model).from_pretrained(None, config=model.config, state_dict=values, dtype=model.dtype)
    model.load_state_dict(rounded.state_dict())
    save_file(stored, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    (folder / "config.json").write_text(json.dumps(config | declared), encoding="utf-8")
    return folder


def gptq(model: Any, folder: Path, bits: int = 4, size: int = 32, **settings: Any) -> Path:
    def convert(name: str, weight: Tensor) -> tuple[Tensors, Tensor]:
        if not _PROJECTION.fullmatch(name):
            return {name: weight}, weight
        is_conv1d, layer = model.config.model_type == "gpt2", name.removesuffix(".weight")
        weight = weight.T if is_conv1d else weight
        own = (one["bits"] for key, one in settings.get("dynamic", {}).items() if re.match(key[2:], layer))
        width, columns = next(own, bits), weight.shape[1]
        order = torch.randperm(columns) if settings.get("desc_act") else torch.arange(columns)
        step, back = columns if size == -1 else size, order.argsort()
        codes, scales, zeros, values = _round(weight[:, order], width, step)
        zeros = (zeros - int(settings.get("checkpoint_format") != "gptq_v2")) % 2**width
        parts = {
            "qweight": _stream(codes[:, back], width).T,
            "qzeros": _stream(zeros.T, width),
            "scales": scales.T,
            "g_idx": (back // step).int(),
        }
        values = values[:, back]
        return {f"{layer}.{key}": part for key, part in parts.items()}, values.T if is_conv1d else values

    declared = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": False, **settings}
    return rewrite(model, folder, convert, quantization_config=declared)


def awq(model: Any, folder: Path, size: int = 32) -> Path:
    def words(codes: Tensor) -> Tensor:
        return _stream(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def convert(name: str, weight: Tensor) -> tuple[Tensors, Tensor]:
        if not _PROJECTION.fullmatch(name):
            return {name: weight}, weight
        codes, scales, zeros, values = _round(weight, 4, size)
        parts = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    declared = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm", "zero_point": True}
    return rewrite(model, folder, convert, quantization_config=declared)


def mlx(
    model: Any, folder: Path, bits: int = 4, size: int = 32, layers: dict[str, int] | None = None
) -> Path:
    """Every matrix is quantized, routers and embeddings too. `layers` gives single layers other bits."""

    def convert(name: str, weight: Tensor) -> tuple[Tensors, Tensor]:
        if weight.ndim != 2:
            return {name: weight}, weight
        layer = name.removesuffix(".weight")
        width = (layers or {}).get(layer, bits)
        codes, scales, zeros, _ = _round(weight, width, size)
        biases = (-zeros * scales).half()
        values = codes.unflatten(1, (-1, size)) * scales[..., None] + biases[..., None]
        words = _stream(codes, width).view(torch.uint32)
        return {name: words, f"{layer}.scales": scales, f"{layer}.biases": biases}, values.flatten(1)

    own = {layer: {"bits": width, "group_size": size} for layer, width in (layers or {}).items()}
    declared = {"bits": bits, "group_size": size, "mode": "affine", **own}
    path = (
        rewrite(model, folder, convert, quantization=declared, quantization_config=declared)
        / "model.safetensors"
    )
    stacks: dict[str, dict[int, Tensor]] = {}
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in list(tensors):
        if found := re.fullmatch(r"(.+)\.experts\.(\d+)\.(\w+)\.(\w+)", name):
            half = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(found[3], found[3])
            stacks.setdefault(f"{found[1]}.switch_mlp.{half}.{found[4]}", {})[int(found[2])] = tensors.pop(
                name
            )
    tensors |= {name: torch.stack([each[n] for n in sorted(each)]) for name, each in stacks.items()}
    save_file(tensors, path, {"format": "mlx"})
    return folder


def compressed_tensors(model: Any, folder: Path, layout: str = "pack-quantized", **weights: Any) -> Path:
    """The package itself finds the scales, packs the codes and expands them again."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    settings = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=settings, format=layout)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def convert(name: str, weight: Tensor) -> tuple[Tensors, Tensor]:
        if not _PROJECTION.fullmatch(name):
            return {name: weight}, weight
        rows, columns = weight.shape
        is_whole = settings.strategy == "tensor"
        height, width = settings.block_structure or (rows if is_whole else 1, settings.group_size or columns)
        blocks = weight.view(rows // height, height, columns // width, width)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings)
        scales, zeros = (one.flatten() if is_whole else one for one in (scales, zeros))
        parts = compressor.compress(
            {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme
        )
        values = compressor.decompress(parts, scheme)["weight"]
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    declared = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    groups = {"config_groups": {"group_0": scheme.model_dump(mode="json")}, "ignore": ["lm_head"]}
    return rewrite(model, folder, convert, quantization_config=declared | groups)


def float8(model: Any, folder: Path) -> Path:
    def convert(name: str, weight: Tensor) -> tuple[Tensors, Tensor]:
        small = weight.to(torch.float8_e4m3fn) if weight.ndim == 2 else weight
        return {name: small}, small.to(weight.dtype)

    return rewrite(model, folder, convert)


def gguf(model: Any, folder: Path) -> Path:
    """A Llama in Q4_0. Gives the file."""
    import gguf

    config, matrices = model.config, gguf.GGMLQuantizationType.Q4_0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    file = gguf.GGUFWriter(folder / "model.gguf", "llama")
    file.add_name("small")
    file.add_vocab_size(config.vocab_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    for name, weight in model.state_dict().items():
        own = matrices if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.numpy(), own)
        file.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", data, raw_dtype=own)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return folder / "model.gguf"
