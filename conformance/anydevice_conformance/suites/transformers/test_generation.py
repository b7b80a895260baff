"""`generate` gives the CPU's tokens, with each strategy and each cache."""

from __future__ import annotations

import copy
from typing import Any

import pytest
import torch
from transformers import set_seed

from ._families import FAMILIES

STRATEGIES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "forbidden-words": {"bad_words_ids": [[5], [6, 7]], "suppress_tokens": [8], "min_new_tokens": 3},
    "guidance": {"guidance_scale": 1.5},
    "prompt-lookup": {"prompt_lookup_num_tokens": 2},
    "no-cache": {"use_cache": False},
}
SAMPLERS: dict[str, dict[str, Any]] = {
    "top-k": {"top_k": 20},
    "top-p": {"top_p": 0.9, "temperature": 2.0},
    "typical": {"typical_p": 0.9},
    "min-p": {"min_p": 0.01},
    "eta": {"eta_cutoff": 0.01},
    "beams": {"num_beams": 2, "temperature": 3.0},
}


def build(family: str) -> Any:
    set_seed(0)
    # Wide weights keep the best tokens apart, so that rounding cannot change their order.
    return FAMILIES[family].model_class(FAMILIES[family].config(initializer_range=0.3)).eval()


def generate(model: Any, family: str, rows: int = 3, **options: Any) -> list[list[int]]:
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(0)
    batch = FAMILIES[family].batch()
    torch.set_rng_state(state)
    inputs = {
        name: tensor.flip(-1)[-rows:].to(model.device)  # flipped, the padding is on the left
        for name, tensor in batch.items()
        if not name.startswith("decoder_")
    }
    return model.generate(**inputs, max_new_tokens=6, **options).tolist()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_gives_the_tokens_of_the_cpu(strategy: str, device: torch.device) -> None:
    model, rows = build("llama"), 1 if strategy in ("guidance", "prompt-lookup") else 3
    expected = generate(model, "llama", rows, **STRATEGIES[strategy])
    assert generate(model.to(device), "llama", rows, **STRATEGIES[strategy]) == expected


@pytest.mark.parametrize("family", ["bart", "gemma2", "gpt2", "mixtral", "t5", "whisper"])
def test_family_gives_the_tokens_of_the_cpu(family: str, device: torch.device) -> None:
    model = build(family)
    expected = generate(model, family)
    assert generate(model.to(device), family) == expected


def test_an_assistant_changes_no_token(device: torch.device) -> None:
    model, assistant = build("llama").to(device), build("gpt2").to(device)
    assert generate(model, "llama", 1, assistant_model=assistant) == generate(model, "llama", 1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampling_follows_the_seed(sampler: str, device: torch.device) -> None:
    model = build("llama").to(device)

    def sample(seed: int) -> list[list[int]]:
        set_seed(seed)
        return generate(model, "llama", do_sample=True, **SAMPLERS[sampler])

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.feature("caches")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["static", "offloaded", "offloaded_static"])
def test_cache_changes_no_token(cache: str, family: str, device: torch.device) -> None:
    if device.type == "cpu" and "offloaded" in cache:
        pytest.skip("there is nothing to offload from")
    model = build(family)
    expected = generate(model, family)
    model.generation_config.disable_compile = True
    assert generate(model.to(device), family, cache_implementation=cache) == expected


@pytest.mark.feature("caches")
def test_a_copied_cache_continues_the_text(device: torch.device) -> None:
    model = build("llama").to(device)
    ids = torch.arange(3, 11, device=device)[None]
    with torch.no_grad():
        cache = copy.deepcopy(model(ids[:, :5], use_cache=True).past_key_values)
        continued, whole = model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits
    torch.testing.assert_close(continued, whole[:, 5:], rtol=1e-3, atol=1e-3)
