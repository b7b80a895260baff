"""A mixture of experts in 4 bits, against one whose experts bitsandbytes has rounded on the CPU."""

from __future__ import annotations

from pathlib import Path

import pytest
import torch
import transformers

from . import _tiny


@pytest.mark.fix("4bit-experts", fails_with="AssertionError: the experts are not packed")
@pytest.mark.parametrize(("quant_type", "is_double"), [("nf4", True), ("fp4", False)])
def test_a_mixture_in_4_bits_is_small(
    device: torch.device, tmp_path: Path, quant_type: str, is_double: bool
) -> None:
    _tiny.needs_accelerator(device)
    bitsandbytes = pytest.importorskip("bitsandbytes", minversion="0.50").functional
    pytest.importorskip("transformers", minversion="5.27")
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=_tiny.VOCABULARY,
        hidden_size=128,
        moe_intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=8,
        num_experts_per_tok=4,
        initializer_range=0.1,
    )
    reference = transformers.Qwen3MoeForCausalLM(config).eval()
    reference.save_pretrained(tmp_path)
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=is_double,
        llm_int8_skip_modules=["lm_head", ".*self_attn"],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=four_bits, device_map={"": device}
    )
    assert model.get_memory_footprint() < 0.3 * reference.get_memory_footprint(), "the experts are not packed"

    for stack in reference.model.layers[0].mlp.experts.parameters():
        for expert in stack.data:
            packed = bitsandbytes.quantize_4bit(expert, quant_type=quant_type, compress_statistics=is_double)
            expert.copy_(bitsandbytes.dequantize_4bit(*packed))
    with torch.no_grad():
        got, expected = model(_tiny.tokens(2).to(device)).logits.cpu(), reference(_tiny.tokens(2)).logits
    # A value that falls between two codes may take either.
    assert (got - expected).norm() < 0.02 * expected.norm()
