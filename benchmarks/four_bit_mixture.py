"""A mixture of experts with the sizes of Qwen3-30B-A3B in 4 bits: its weights, and the peak of tuning it.

Models of one and of two layers are measured, and the line through them is taken to 48 layers. Exits 1 when a
goal is missed. Without a device at hand, set HF_ANYDEVICE_SIMULATE=mps. It needs requirements/neighbours.txt.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from memory import GB, Row, apart, in_folders, report, tune

LAYERS = 48
SIZES = {"vocab_size": 151_936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
SIZES |= {"num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj"]


def skeleton(layers: int) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("qwen3_moe", **SIZES, num_hidden_layers=layers)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def bf16_size(layers: int) -> float:
    return skeleton(layers).get_memory_footprint() / GB


def save(folder: str, layers: int) -> None:
    """Random weights, with a matrix for each expert as in the published files. No model is built whole."""
    model, files = skeleton(layers), {}
    model.config.save_pretrained(folder)
    for name, weight in model.state_dict().items():
        shapes = {name: weight.shape}
        if weight.ndim == 3:
            layer, _, stack = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            shape = torch.Size((weight.shape[1] // len(parts), weight.shape[2]))
            shapes = {
                f"{layer}.{expert}.{part}.weight": shape for expert in range(len(weight)) for part in parts
            }
        files |= dict.fromkeys(shapes, f"{name}.safetensors")
        if not (path := Path(folder, f"{name}.safetensors")).exists():
            save_file({key: values(shape) for key, shape in shapes.items()}, path, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def values(shape: torch.Size) -> torch.Tensor:
    return (torch.ones(shape) if len(shape) == 1 else torch.rand(shape).sub_(0.5).mul_(0.07)).bfloat16()


def rows(folder: str) -> Iterator[Row]:
    measured = []
    for layers in (1, 2):
        apart(False, save, folder, layers)
        measured.append(apart(True, tune, folder, True, True, ADAPTED))
        yield f"Measured with {layers} of {LAYERS} layers, training, GB", None, measured[-1][0], None
    one, two = measured
    yield "A layer's weights, against bf16, GB", bf16_size(2) - bf16_size(1), two[2] - one[2], 0.35
    training, loading, weights = (a + (b - a) * (LAYERS - 1) for a, b in zip(one, two, strict=True))
    yield "Worked out: weights, against bf16, GB", bf16_size(LAYERS), weights, 0.35
    yield "Worked out: loading, GB", None, loading, 20
    yield "Worked out: training, GB", None, training, 20


if __name__ == "__main__":
    sys.exit(report(in_folders([rows])))
