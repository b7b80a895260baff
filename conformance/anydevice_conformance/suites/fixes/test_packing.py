"""Packing: each sample in a shared row gets the output that it would get alone."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import pytest
import torch
import transformers

from . import _tiny

LENGTHS = (7, 3, 7, 1)
pytestmark = pytest.mark.fix("packed-samples", fails_with=r"assert tensor.* <= .*norm\(\)")
_SIZES = {"vocab_size": _tiny.VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.4}
_ATTENTION = {"num_attention_heads": 2, "intermediate_size": 16}
_MODELS: dict[str, dict[str, Any]] = {
    "llama": _ATTENTION,
    "bloom": {"n_head": 2},
    "mamba": {"state_size": 4},
    "bert": _ATTENTION,
    "modernbert": {**_ATTENTION, "local_attention": 4, "pad_token_id": 0},
    "convbert": {**_ATTENTION, "embedding_size": 16},
}


def _model(model_type: str, implementation: str | None, device: torch.device) -> Any:
    _tiny.needs_accelerator(device)
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release has no {model_type}")
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **_MODELS[model_type])
    auto = transformers.AutoModelForMaskedLM if "bert" in model_type else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation).eval().to(device)


def _marks(way: str, device: torch.device) -> dict[str, Any]:
    if way == "lengths":
        bounds = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32).to(device)
        longest = {"max_length_q": max(LENGTHS), "max_length_k": max(LENGTHS)}
        return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, **longest}
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(device)
    return {
        "position_ids": positions,
        "attention_mask": torch.ones_like(positions) if way == "mask" else None,
    }


def _assert_samples_stay_apart(model: Any, way: str) -> None:
    ids = _tiny.tokens(1, sum(LENGTHS)).to(model.device)
    with torch.no_grad():
        expected = torch.cat([model(sample.contiguous()).logits.cpu() for sample in ids.split(LENGTHS, 1)], 1)
        logits = model(ids, **_marks(way, model.device)).logits.cpu()
    assert (logits - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("way", ["positions", "lengths"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_decoder_keeps_samples_apart(device: torch.device, implementation: str, way: str) -> None:
    _assert_samples_stay_apart(_model("llama", implementation, device), way)


def test_flash_attention_keeps_samples_apart_under_a_mask(device: torch.device) -> None:
    _assert_samples_stay_apart(_model("llama", "flash_attention_2", device), "mask")


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@pytest.mark.parametrize("way", ["positions", "lengths"])
def test_an_encoder_keeps_samples_apart(device: torch.device, model_type: str, way: str) -> None:
    _assert_samples_stay_apart(_model(model_type, "sdpa", device), way)


@pytest.mark.parametrize("model_type", ["bloom", "mamba", "convbert"])
def test_models_that_no_mask_can_help_keep_samples_apart(device: torch.device, model_type: str) -> None:
    _assert_samples_stay_apart(_model(model_type, None, device), "positions")
