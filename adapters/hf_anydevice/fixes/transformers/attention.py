"""sdpa and eager attention in transformers, and the implementation named "anydevice"."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, fix, is_older, mentions
from ._plain_models import PLAIN_MODULES

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/main/src/transformers"
# A softcap or sinks keep these from sdpa, so eager is what they get by default.
_EAGER_MODULES = tuple(
    f"transformers.models.{folder}.modeling_{folder}"
    for folder in (
        *("flint", "gemma2", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash"),
        *("openai_privacy_filter", "t5gemma", "vaultgemma"),
    )
)


@functools.cache
def register() -> None:
    from ._registration import register_anydevice

    register_anydevice(importlib.import_module("transformers.modeling_utils"), Patcher())


@fix(
    "sdpa-softcap",
    "transformers.modeling_utils",
    "transformers.models.gemma2.modeling_gemma2",
    symptom="Under sdpa, Gemma 2 and its kin lose the cap on their attention scores without a word.",
    devices="all",
    versions="transformers before 5",
    upstream=f"{_SOURCE}/integrations/sdpa_attention.py",
)
def softcap(module: Any, backend: Backend, patch: Patcher) -> None:
    if hasattr(module, "Gemma2SdpaAttention"):

        @patch.around(module.Gemma2SdpaAttention, "forward")
        def _(original: Original, layer: Any, hidden_states: Any, *arguments: Any, **options: Any) -> Any:
            is_capped = (
                layer.config.attn_logit_softcapping and hidden_states.device.type == backend.device_type
            )
            forward = module.Gemma2Attention.forward if is_capped else original
            return forward(layer, hidden_states, *arguments, **options)

        return
    sdpa = sys.modules.get("transformers.integrations.sdpa_attention")
    if (
        sdpa is None
        or not hasattr(module, "AttentionInterface")
        or mentions(sdpa.sdpa_attention_forward, "softcap")
    ):
        raise NotNeeded("sdpa does not ignore a softcap")
    _divert_sdpa(module, backend, patch, lambda mask, query, options: bool(options.get("softcap")))


@fix(
    "attention-masks",
    "transformers.modeling_utils",
    *PLAIN_MODULES,
    symptom="A sliding window, padding or packing costs a mask that grows with the square of the length.",
    devices="all",
    versions="transformers 4.53 and later",
    upstream=f"{_SOURCE}/masking_utils.py",
)
def masks(module: Any, backend: Backend, patch: Patcher) -> None:
    if not hasattr(sys.modules["transformers.modeling_utils"], "AttentionInterface"):
        raise NotNeeded("each model builds its own mask, and flash_attention_2 needs none")
    from ._attention_function import suits_fused_kernel
    from ._patterns import Pattern, describe_masks

    if module.__name__ in PLAIN_MODULES:
        if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
            raise NotNeeded("this model's own attention reads the mask")
        served = ("sdpa", "eager") if module.__name__ in _EAGER_MODULES else ("sdpa",)
        describe_masks(module, patch, lambda name, device: name in served and backend.owns(device))
        return

    def is_ours(mask: Any, query: Any, options: dict[str, Any]) -> bool:
        if not isinstance(mask, Pattern):
            return False
        return bool(options.get("softcap")) or not suits_fused_kernel(
            mask, query, options.get("dropout", 0.0)
        )

    _divert_sdpa(module, backend, patch, is_ours)


@fix(
    "eager-attention-memory",
    *_EAGER_MODULES,
    symptom="Models with a softcap or sinks keep every score matrix, so long inputs run out of memory.",
    devices="all",
    versions="transformers 4.48 and later",
    upstream=f"{_SOURCE}/models/gpt_oss/modeling_gpt_oss.py",
)
def eager_memory(module: Any, backend: Backend, patch: Patcher) -> None:
    if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        raise NotNeeded("attention is built into the model's class, and flash_attention_2 replaces it")
    from ._attention_function import anydevice_attention, is_worth_tiling
    from ._patterns import as_tensor

    @patch.around(module, "eager_attention_forward")
    def _(
        original: Original,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if (
            rest
            or query.device.type != backend.device_type
            or not is_worth_tiling(layer, query, key, options)
        ):
            return original(layer, query, key, value, as_tensor(attention_mask), *rest, **options)
        # Eager attention hides only what the mask hides.
        return anydevice_attention(
            layer, query, key, value, attention_mask, **{**options, "is_causal": False}
        )


@fix(
    "fused-sdpa-switch",
    "transformers.modeling_utils",
    symptom="With several cards, loading a model switches fused attention off for the whole process.",
    devices="ROCm",
    versions="transformers 4.46, on torch 2.4.1 and later",
    upstream=f"{_SOURCE}/modeling_utils.py",
)
def fused_switch(modeling_utils: Any, backend: Backend, patch: Patcher) -> None:
    choose = getattr(modeling_utils.PreTrainedModel, "_autoset_attn_implementation", None)
    if not backend.poses_as_cuda or choose is None or not mentions(choose.__func__, "enable_flash_sdp"):
        raise NotNeeded("transformers leaves fused attention on")
    if mentions(choose.__func__, "2.4.1") or is_older("torch", "2.4.1"):
        raise NotNeeded("transformers switches it off only where torch needs that")
    switches = modeling_utils.torch.backends.cuda

    def is_still_true(record: logging.LogRecord) -> bool:
        return "multi-gpu setup with ROCM" not in record.getMessage()

    modeling_utils.logger.addFilter(is_still_true)
    patch.on_undo(lambda: modeling_utils.logger.removeFilter(is_still_true))

    @patch.around(modeling_utils.PreTrainedModel, "_autoset_attn_implementation")
    def _(original: Original, *arguments: Any, **options: Any) -> Any:
        was_on = switches.flash_sdp_enabled()
        try:
            return original(*arguments, **options)
        finally:
            switches.enable_flash_sdp(was_on)


def _divert_sdpa(modeling_utils: Any, backend: Backend, patch: Patcher, is_ours: Original) -> None:
    from ._attention_function import anydevice_attention
    from ._patterns import as_tensor

    functions = modeling_utils.AttentionInterface._global_mapping
    original, device_type = functions["sdpa"], backend.device_type

    @functools.wraps(original)
    def attend(
        layer: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **options: Any
    ) -> Any:
        if not rest and query.device.type == device_type and is_ours(attention_mask, query, options):
            return anydevice_attention(layer, query, key, value, attention_mask, **options)
        return original(layer, query, key, value, as_tensor(attention_mask), *rest, **options)

    patch.set_item(functions, "sdpa", attend)
