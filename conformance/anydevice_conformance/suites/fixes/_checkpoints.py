"""Small checkpoints in FP8 and MXFP4, with random weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from . import _tiny

_BLOCK = 32
_SIZES: dict[str, Any] = {
    "vocab_size": _tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def declare(folder: Path, **quantization: Any) -> None:
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8")) | {"quantization_config": quantization}
    path.write_text(json.dumps(config), encoding="utf-8")


def _rewrite(config: Any, folder: Path, convert: Any, **quantization: Any) -> Path:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = {key: value for pair in load_file(path).items() for key, value in convert(*pair).items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    declare(folder, **quantization)
    return folder


def _as_fp8(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    if not name.endswith("proj.weight"):
        return {name: weight}
    scales = (1 + torch.rand(len(weight) // _BLOCK, weight.shape[1] // _BLOCK)) / 2000
    return {name: (weight * 4000).clamp(-448, 448).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def _as_mxfp4(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    groups = (len(weight), weight.shape[2], weight.shape[1] // _BLOCK)
    return {
        f"{name}_blocks": torch.randint(256, (*groups, _BLOCK // 2), dtype=torch.uint8),
        f"{name}_scales": torch.randint(119, 123, groups, dtype=torch.uint8),
    }


def fp8(folder: Path, **sizes: Any) -> Path:
    config = transformers.LlamaConfig(**_SIZES | sizes)
    return _rewrite(config, folder, _as_fp8, quant_method="fp8", weight_block_size=[_BLOCK, _BLOCK])


def fp8_experts(folder: Path) -> Path:
    config = transformers.Qwen3MoeConfig(
        **_SIZES, moe_intermediate_size=64, num_experts=4, num_experts_per_tok=2
    )
    return _rewrite(config, folder, _as_fp8, quant_method="fp8", weight_block_size=[_BLOCK, _BLOCK])


def mxfp4(folder: Path, **sizes: Any) -> Path:
    config = transformers.GptOssConfig(**_SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2} | sizes)
    return _rewrite(config, folder, _as_mxfp4, quant_method="mxfp4")


def expanded(folder: Path) -> Any:
    """On the CPU, as transformers expands it."""
    method = transformers.AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
    config = transformers.FineGrainedFP8Config if method == "fp8" else transformers.Mxfp4Config
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config(dequantize=True)
    )
