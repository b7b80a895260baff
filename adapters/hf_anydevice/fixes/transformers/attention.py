"""Fixes for attention in transformers. `attention.routing` decides on each call that they wrap."""

from __future__ import annotations

import copy
import logging
from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import Original, Patcher, fix, is_older
from .._conditions import HAS_AUTOCAST, NOT_CUDA, POSES_AS_CUDA
from ..torch.attention import take_sdpa

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/main/src/transformers"
# A softcap or sinks keep these from sdpa, so eager is what they get by default.
_EAGER_MODELS = (
    "flint gemma2 gpt_oss granite_swa granitemoe_swa mimo_v2_flash openai_privacy_filter t5gemma vaultgemma"
)
_EAGER_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in _EAGER_MODELS.split()}


@fix(
    "attention-masks",
    "transformers.masking_utils",
    "transformers.modeling_utils",
    prevents="out of memory",
    symptom="A sliding window, padding or packing costs a mask that grows with the square of the length.",
    upstream=f"{_SOURCE}/masking_utils.py",
    after=["packed-samples"],  # which builds the masks that this describes
    releases={"transformers": ">=4.53"},
)
def masks(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...attention.routing.masks import describe_masks
    from ...attention.routing.running import record_models

    if module.__name__.endswith("modeling_utils"):
        record_models(module.PreTrainedModel, patch)
    else:
        take_sdpa("attention-masks", backend, patch)
        describe_masks(module, patch)


@fix(
    "sdpa-softcap",
    "transformers.modeling_utils",
    "transformers.models.*",
    prevents="wrong results",
    symptom="Under sdpa, Gemma 2 and its kin lose the cap on their attention scores without a word.",
    upstream=f"{_SOURCE}/integrations/sdpa_attention.py",
    releases={"transformers": "<5.21"},
)
def softcap(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "transformers.modeling_utils" and not is_older("transformers", "4.48"):
        from ...attention.routing import reasons
        from ...attention.routing.route import capped_sdpa

        table = getattr(module.ALL_ATTENTION_FUNCTIONS, "_global_mapping", module.ALL_ATTENTION_FUNCTIONS)
        patch.set_item(reasons, "sdpa-softcap", backend.device_type)
        patch.around(module, "sdpa_attention_forward", [table])(capped_sdpa)
    elif module.__name__.endswith(".modeling_gemma2") and is_older("transformers", "4.48"):

        @patch.around(module.Gemma2SdpaAttention, "forward")
        def _(original: Original, layer: Any, hidden_states: Any, **options: Any) -> Any:
            is_capped = layer.config.attn_logit_softcapping and backend.owns(hidden_states.device)
            return (module.Gemma2Attention.forward if is_capped else original)(
                layer, hidden_states, **options
            )


@fix(
    "eager-attention-memory",
    "transformers.models.*",
    prevents="out of memory",
    symptom="Models with a softcap or sinks keep every score matrix, and run out of memory.",
    upstream=f"{_SOURCE}/models/gpt_oss/modeling_gpt_oss.py",
    releases={"transformers": ">=4.48"},
)
def eager_memory(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ in _EAGER_MODULES:
        from ...attention.routing import reasons
        from ...attention.routing.route import eager
        from ...attention.routing.running import record_models

        record_models(module.PreTrainedModel, patch)
        patch.set_item(reasons, "eager-attention-memory", backend.device_type)
        patch.around(module, "eager_attention_forward")(eager)


@fix(
    "fused-sdpa-switch",
    "transformers.modeling_utils",
    prevents="slowness",
    symptom="With several cards, loading a model switches fused attention off for the whole process.",
    upstream=f"{_SOURCE}/modeling_utils.py",
    when=[POSES_AS_CUDA],
    releases={"transformers": "<4.49", "torch": ">=2.4.1"},
)
def fused_switch(modeling_utils: Any, backend: Backend, patch: Patcher) -> None:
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


@fix(
    "flash-attention",
    "transformers.modeling_utils",
    prevents="errors",
    symptom="Asking for flash attention raises, unless a vendor's flash_attn or a kernel from the Hub loads.",
    upstream=f"{_SOURCE}/modeling_flash_attention_utils.py",
)
def flash_attention(modeling_utils: Any, backend: Backend, patch: Patcher) -> None:
    from ._flash import serve_flash_attention

    serve_flash_attention(modeling_utils, patch, backend)


@fix(
    "flash-attention-graphs",
    "transformers.generation.continuous_batching.initialization",
    prevents="errors",
    symptom="generate_batch captures flash attention in a graph, where our kernels cannot run.",
    upstream=f"{_SOURCE}/generation/continuous_batching/initialization.py",
    when=[POSES_AS_CUDA],
    releases={"transformers": ">=5.9"},
)
def flash_graphs(initialization: Any, backend: Backend, patch: Patcher) -> None:
    from ._flash_names import FLASH, lacks_flash_attn

    @patch.around(initialization, "resolve_continuous_batching_config")
    def _(original: Original, config: Any, cb_config: Any, *arguments: Any, **options: Any) -> Any:
        if str(config._attn_implementation).endswith(FLASH) and lacks_flash_attn():
            if any(cb_config.cuda_graph_booleans):
                warn_once("flash attention runs on our kernels, so no graph is captured.")
            cb_config = copy.copy(cb_config)
            cb_config.use_cuda_graph = False
        return original(config, cb_config, *arguments, **options)


@fix(
    "flash-attention-autocast",
    "transformers.modeling_flash_attention_utils",
    prevents="errors",
    symptom="Under autocast, flash attention is handed float32: a vendor's kernel refuses it, and ours takes "
    "twice the memory.",
    upstream=f"{_SOURCE}/integrations/flash_attention.py",
    when=[NOT_CUDA, HAS_AUTOCAST],
    releases={"transformers": "<5.10"},
)
def flash_autocast(flash_utils: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops.autocast import autocast

    @patch.around(flash_utils, "_flash_attention_forward")
    def _(original: Original, *arguments: Any, **options: Any) -> Any:
        states = [autocast(part) if backend.owns(part.device) else part for part in arguments[:3]]
        return original(*states, *arguments[3:], **options)
