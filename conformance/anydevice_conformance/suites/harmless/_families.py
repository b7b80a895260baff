"""The models and batches. Batches are as large as people use, and models as thin as will do."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ._torch_models import SdpaLayer, TorchModel

VOCABULARY = 64
_HEAD_WIDTH = 32  # the narrowest that every device's fused kernel takes
_PAD = 0


class Size(NamedTuple):
    rows: int
    length: int
    heads: int
    layers: int


@dataclasses.dataclass(frozen=True)
class Family:
    kind: Literal["torch", "encoder", "decoder", "seq2seq"]
    model_type: str
    attention: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # As for generation. A query in that padding is left with no key to see.
    pads_left: bool = False


_WINDOW = {"sliding_window": 128}
_LOW_CAP = {**_WINDOW, "attn_logit_softcapping": 1.0}
_TWO_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "sdpa": Family("torch", "sdpa"),
    "torch_encoder": Family("torch", "TransformerEncoderLayer"),
    "bert": Family("encoder", "bert", "sdpa"),
    "modernbert": Family(
        "encoder", "modernbert", "sdpa", {"reference_compile": False, "cls_token_id": 1, "sep_token_id": 2}
    ),
    "t5": Family("seq2seq", "t5", settings={"d_kv": _HEAD_WIDTH, "d_ff": 32, "decoder_start_token_id": 1}),
    "gpt2": Family("decoder", "gpt2", "sdpa", pads_left=True),
    "llama": Family("decoder", "llama", "sdpa", pads_left=True),
    "llama_eager": Family("decoder", "llama", "eager", pads_left=True),
    "mistral": Family("decoder", "mistral", "sdpa", _WINDOW, pads_left=True),
    "gemma2_eager": Family("decoder", "gemma2", "eager", _WINDOW, pads_left=True),
    "low_cap": Family("decoder", "gemma2", "sdpa", _LOW_CAP),
    "low_cap_eager": Family("decoder", "gemma2", "eager", _LOW_CAP),
    "gpt_oss": Family("decoder", "gpt_oss", "eager", _TWO_EXPERTS, pads_left=True),
}
_SIZES = {
    "short": Size(rows=8, length=256, heads=2, layers=2),
    "twelve_heads": Size(rows=16, length=512, heads=12, layers=1),
    "long": Size(rows=1, length=4096, heads=1, layers=1),
    "long_batch": Size(rows=5, length=4096, heads=1, layers=1),
}
_SHORT_FOR_ENCODERS = Size(rows=16, length=512, heads=1, layers=2)
_AUTO_CLASSES = {
    "encoder": "AutoModelForMaskedLM",
    "decoder": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}


def size_of(family: Family, name: str) -> Size:
    return _SHORT_FOR_ENCODERS if name == "short" and family.kind == "encoder" else _SIZES[name]


def build(family: Family, size: Size, dropout: float = 0.0, **settings: Any) -> Any:
    width = size.heads * _HEAD_WIDTH
    if family.kind == "torch":
        layers: list[nn.Module] = [
            SdpaLayer(width, size.heads, dropout)
            if family.model_type == "sdpa"
            else nn.TransformerEncoderLayer(width, size.heads, width, dropout, batch_first=True)
            for _ in range(size.layers)
        ]
        return TorchModel(layers, VOCABULARY, width)

    import transformers  # here, so that a process for plain torch starts quickly

    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "max_position_embeddings": 2 * size.length,
        "initializer_range": 0.2,  # at the default, attention is nearly a mean and hides mistakes
        "pad_token_id": _PAD,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if family.kind == "decoder":
        shape |= {"num_key_value_heads": 1, "head_dim": _HEAD_WIDTH}
    if family.kind == "seq2seq":
        shape |= {"num_decoder_layers": size.layers}
    config = transformers.AutoConfig.for_model(family.model_type, **shape | dict(family.settings) | settings)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    auto_class = getattr(transformers, _AUTO_CLASSES[family.kind])
    return auto_class.from_config(config, attn_implementation=family.attention)


def batch(family: Family, size: Size, is_padded: bool) -> dict[str, Tensor]:
    tokens = torch.randint(3, VOCABULARY, size[:2], generator=torch.Generator().manual_seed(1))
    inputs = {"input_ids": tokens}
    if is_padded:
        lengths = torch.linspace(0.6 * size.length, size.length, size.rows).long()
        is_real = torch.arange(size.length) < lengths[:, None]
        is_real = is_real.flip(1) if family.pads_left else is_real
        inputs = {"input_ids": tokens.where(is_real, _PAD), "attention_mask": is_real.long()}
    if family.kind == "seq2seq":
        inputs["decoder_input_ids"] = tokens[:, :32].clone()
    return inputs


def labels(inputs: Mapping[str, Tensor]) -> Tensor:
    tokens = inputs.get("decoder_input_ids", inputs["input_ids"])
    return tokens.masked_fill(tokens == _PAD, -100)
