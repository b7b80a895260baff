"""Reads what mlx-lm writes, and undoes the ways in which it renames and rearranges some tensors."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping

import torch

from .files import FLOATS, Block, Checkpoint, Entry, Stored, Unreadable, Unserved, joined
from .formats import Floats, Scaled
from .readers import Settings, group_size, require, sides

# mlx-lm adds 1 to these models' norms, where transformers adds it in each call.
_SHIFTS_NORMS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_SHIFTED = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")
# A change of name or shape shows when the tensors are matched with the model, but a change of values does
# not. So a model is listed only once its `sanitize` in mlx-lm has been read.
_KNOWN = (
    *_SHIFTS_NORMS,
    *("afmoe", "apertus", "cohere", "cohere2", "deepseek_v2", "dots1", "ernie4_5", "ernie4_5_moe", "exaone4"),
    *("gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "glm", "glm4", "glm4_moe", "gpt_bigcode"),
    *("gpt_oss", "gptj", "granite", "helium", "hunyuan_v1_dense", "lfm2", "llama", "mamba", "mamba2"),
    *("minimax_m2", "ministral3", "mistral", "mistral3", "mixtral", "nemotron", "olmo2", "olmo3", "olmoe"),
    *("phi", "phi3", "phimoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3"),
    *("stablelm", "starcoder2"),
)
# For each mode: its bits and its group size, with the defaults first, and the tables of its codes and scales.
_MODES = {
    "affine": ((4, 2, 3, 5, 6, 8), 64, None, None),
    "mxfp4": ((4,), 32, "e2m1", "e8m0"),
    "mxfp8": ((8,), 32, "float8_e4m3fn", "e8m0"),
    "nvfp4": ((4,), 16, "e2m1", "float8_e4m3fn"),
}
_EXPERTS = re.compile(r"(.+)\.(?:switch_mlp|experts)\.(gate|up|down)_proj\.(weight|bias)")


def mlx(checkpoint: Checkpoint, settings: Settings, model_type: str, is_known: Callable[[str], bool]) -> None:
    """`is_known` says whether the model has a place for a tensor of this name."""
    family = model_type.removesuffix("_text")
    if not (layers := checkpoint.layers_with(".scales", ".biases")):
        return
    for layer in layers:
        if family not in _KNOWN:
            raise Unserved(
                f"{layer}.weight belongs to a {model_type} model. mlx-lm changes some models' weights as it "
                "converts them, and its changes to this one are not known here."
            )
        checkpoint.matrices.append(_matrix(checkpoint, layer, settings))
    _gather_experts(checkpoint, is_interleaved=family == "gpt_oss")
    for name, entry in checkpoint.plain.items():
        if "conv" in name and len(entry.shape) > 2:
            shape = (entry.shape[0], entry.shape[-1], *entry.shape[1:-1])
            checkpoint.plain[name] = entry.then(
                lambda kernel: kernel.movedim(-1, 1).contiguous(), shape=shape
            )
        elif family in _SHIFTS_NORMS and name.removesuffix(".weight").endswith(_SHIFTED):
            checkpoint.plain[name] = entry.then(lambda norm: norm.float() - 1)
        checkpoint.is_verbatim &= checkpoint.plain[name] is entry

    def renamed(name: str) -> str:
        bare = name.removeprefix("language_model.")
        return next(filter(is_known, (name, bare, bare.replace("model.", "model.language_model.", 1))), name)

    checkpoint.plain = {renamed(name): entry for name, entry in checkpoint.plain.items()}
    checkpoint.matrices = [dataclasses.replace(one, name=renamed(one.name)) for one in checkpoint.matrices]


def _matrix(checkpoint: Checkpoint, layer: str, settings: Settings) -> Stored:
    codes, own = checkpoint.take(f"{layer}.weight"), settings.get(layer)
    # What a layer's own settings leave open is the mode's default, and not the model's setting.
    own = own if isinstance(own, Mapping) else settings
    widths, size, code_table, scale_table = _MODES[
        require(codes.name, "mode", own.get("mode", "affine"), _MODES)
    ]
    bits = require(codes.name, "bits", own.get("bits") or widths[0], widths)
    *stack, rows, words = sides(codes, most=3)
    columns = words * 32 // bits
    size = group_size(codes.name, own.get("group_size") or size, columns)
    if words * 32 % bits or columns % size:
        raise Unreadable(
            f"{codes.name} has the shape {list(codes.shape)}: no whole groups of {size} by {bits} bits."
        )
    form = Scaled(rows, columns, bits, (1, size), code_table, scale_table)
    grid, scales = (*stack, *form.grid), checkpoint.take(f"{layer}.scales")
    parts = {
        "codes": codes.expect(codes.shape, torch.uint32),
        "scales": scales.expect(grid, *([torch.uint8] if scale_table else FLOATS)),
    }
    if code_table is None:
        parts["offsets"] = checkpoint.take(f"{layer}.biases").expect(grid, *FLOATS)
    return Stored(codes.name, [Block(form, parts)], tuple(stack))


def _gather_experts(checkpoint: Checkpoint, is_interleaved: bool) -> None:
    """mlx-lm holds a layer's gate and up projections apart, and transformers holds them in one parameter."""
    for name in filter(_EXPERTS.fullmatch, list(checkpoint.plain)):
        if name.endswith(".weight"):  # left unquantized
            *stack, rows, columns = sides(codes := checkpoint.take(name), most=3)
            blocks = [Block(Floats(rows, columns), {"codes": codes.expect(codes.shape, *FLOATS)})]
            checkpoint.matrices.append(Stored(name, blocks, tuple(stack)))
    matrices = {one.name: one for one in checkpoint.matrices}
    for name in list(matrices):
        if not (found := _EXPERTS.fullmatch(name)) or found[2] == "up":
            continue
        target, up = f"{found[1]}.experts.", name.replace(".gate_proj.", ".up_proj.")
        if found[2] == "down":
            matrices[name] = dataclasses.replace(matrices[name], name=f"{target}down_proj")
        elif up not in matrices:
            raise Unreadable(f"the checkpoint has {name}, and lacks {up}.")
        else:
            whole = joined(f"{target}gate_up_proj", [matrices[name], matrices.pop(up)])
            matrices[name] = _interleaved(whole) if is_interleaved else whole
        if (bias := name.removesuffix("weight") + "bias") in checkpoint.plain:
            entry = checkpoint.take(bias)
            if found[2] == "gate":
                entry = _alternating(entry, checkpoint.take(up.removesuffix("weight") + "bias"))
            checkpoint.plain[f"{matrices[name].name}_bias"] = entry
    checkpoint.matrices = list(matrices.values())
    checkpoint.is_verbatim &= not is_interleaved


def _interleaved(whole: Stored) -> Stored:
    gate, up = whole.blocks
    if gate.format != up.format:
        raise Unserved(
            f"{whole.label} are quantized in different ways, but the model interleaves their rows."
        )
    parts = {role: _alternating(entry, up.parts[role]) for role, entry in gate.parts.items()}
    form = dataclasses.replace(gate.format, rows=2 * gate.format.rows)
    return dataclasses.replace(whole, blocks=[Block(form, parts)])


def _alternating(even: Entry, odd: Entry) -> Entry:
    experts, rows, *rest = odd.expect(even.shape, even.dtype).shape
    shape = (experts, 2 * rows, *rest)
    return even.then(lambda first: torch.stack([first, odd.read()], 2).view(shape), shape=shape)
