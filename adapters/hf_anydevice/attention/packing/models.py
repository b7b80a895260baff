"""What packing must know of a model, and the way to wrap every model's `forward`.

A model is *plain* if its tokens meet only in attention, and it hands its masks there untouched. A mask then
keeps packed samples apart. Any other model runs once for each length of sample, which is right but slower.
List a model as plain only if tests/attention/sweep.py passes with it.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...patching import Original, Patcher

_LIBRARIES = ("transformers.", "transformers_modules.", "diffusers.")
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


def _module_of(model: Any) -> str:
    # FSDP and parametrizations put a class of their own in front.
    modules = [cls.__module__ for cls in type(model).__mro__ if not cls.__module__.startswith("torch.")]
    return modules[0]


def wrap_forwards(base: Any, patch: Patcher, wrapper_for: Callable[[type], Original | None]) -> None:
    """Wraps `forward` in the subclasses that exist and in those to come, except the user's own."""
    previous = vars(base).get("__init_subclass__")

    def wrap(cls: type) -> None:
        # Not `__call__`: PEFT calls `forward` itself, and accelerate moves the inputs between the two.
        has_forward = cls.__module__.startswith(_LIBRARIES) and inspect.isfunction(vars(cls).get("forward"))
        if patch.is_live and has_forward and (wrapper := wrapper_for(cls)):
            patch.around(cls, "forward")(wrapper)

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        (previous.__get__(None, cls) if previous else super(base, cls).__init_subclass__)(**options)
        wrap(cls)

    patch.set(base, "__init_subclass__", classmethod(__init_subclass__))
    for cls in set(_subclasses(base)):
        wrap(cls)


def _subclasses(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)
