"""What packing must know of a model.

A *plain* one's tokens meet only in attention, and its masks go there untouched, so a mask is enough to keep
packed samples apart. A model that is not listed is still right, at the price of a pass for each length of
sample. Add one only if the sweep over all models passes with it.
"""

from __future__ import annotations

import sys
from typing import Any

from ..._modes import constant_when_compiled

_FOLDERS = """
    afmoe albert apertus arcee bert bitnet camembert codegen cohere cohere2 cohere2_moe cwm deepseek_v2
    deepseek_v3 diffllama distilbert dots1 electra ernie ernie4_5 ernie4_5_moe eurobert exaone4 exaone_moe
    flex_olmo flint gemma gemma2 gemma3 glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss
    gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared gte helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe jina_embeddings_v3 llama mellum mimo_v2_flash minicpm3
    minimax_m2 ministral ministral3 mistral mixtral modernbert modernbert_decoder nanochat nemotron olmo
    olmo2 olmo3 olmoe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe roberta seed_oss smollm3
    solar_open stablelm starcoder2 vaultgemma xlm_roberta youtu
"""
_PLAIN = frozenset(f"transformers.models.{folder}.modeling_{folder}" for folder in _FOLDERS.split())
# These number their tokens from the padding id, so position ids cannot be made up for them.
_NOT_FROM_ZERO = ("camembert", "jina_embeddings_v3", "roberta", "xlm-roberta")
# On releases without the attention interface, these hand their position ids to flash attention.
_READ_POSITIONS = ("gemma", "llama", "mistral", "mixtral", "olmo", "phi", "phi3", "qwen2", "starcoder2")


def is_plain(body: Any, has_positions: bool) -> bool:
    config = body.config
    if _module_of(body) not in _PLAIN or getattr(config, "add_cross_attention", False):
        return False
    if config.model_type in _NOT_FROM_ZERO and not has_positions:
        return False
    if not has_interface(body):
        return uses_flash(body) and config.model_type in _READ_POSITIONS
    return uses_flash(body) or config._attn_implementation in ("sdpa", "eager", "anydevice")


def has_interface(body: Any) -> bool:
    names = vars(sys.modules[_module_of(body)])
    has_masks = "create_causal_mask" in names or "create_bidirectional_mask" in names
    return has_masks and "ALL_ATTENTION_FUNCTIONS" in names


def uses_flash(model: Any) -> bool:
    return "flash" in (model.config._attn_implementation or "")


def is_encoder(model: Any) -> bool:
    config = model.config
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")  # not "vision"
    if is_bidirectional or not getattr(config, "is_causal", True):
        return True
    if _has_head(config.model_type, "MASKED_LM"):
        return not getattr(config, "is_decoder", False)
    is_causal = _has_head(config.model_type, "CAUSAL_LM")
    is_causal = is_causal or "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    return not (is_causal or any(getattr(part, "is_causal", False) for part in model.modules()))


@constant_when_compiled  # the compiler of torch 2.4 cannot follow this import
def _has_head(model_type: str, task: str) -> bool:
    from transformers.models.auto import modeling_auto

    return model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def _module_of(model: Any) -> str:
    # FSDP and parametrizations put a class of their own in front.
    modules = [cls.__module__ for cls in type(model).__mro__ if not cls.__module__.startswith("torch.")]
    return modules[0]
