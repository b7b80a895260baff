"""`attn_implementation="anydevice"`: our kernels by name, on any machine."""

from __future__ import annotations

import functools
from typing import Any

from ...attention.packing.forward import keep_samples_apart, separate_in_masks
from ...attention.routing.masks import describe_masks
from ...attention.routing.route import anydevice
from ...attention.routing.running import record_models
from ...patching import Original, Patcher, is_older
from ._flash import serve_flash_attention
from ._flash_names import FLASH

NAME = "anydevice"


@functools.cache
def register() -> None:
    from transformers import modeling_utils

    patch, has_interface = Patcher(), not is_older("transformers", "4.53")
    name = NAME if has_interface else FLASH
    keep_samples_apart(modeling_utils, patch, lambda model, _: model.config._attn_implementation == name)
    (_add_to_interface if has_interface else _add_as_flash)(modeling_utils, patch)


def _add_to_interface(modeling_utils: Any, patch: Patcher) -> None:
    from transformers import masking_utils

    separate_in_masks(masking_utils, patch)
    describe_masks(masking_utils, patch)
    record_models(modeling_utils.PreTrainedModel, patch)
    modeling_utils.AttentionInterface.register(NAME, anydevice)
    masking_utils.AttentionMaskInterface.register(NAME, masking_utils.sdpa_mask)

    @patch.around(modeling_utils.PreTrainedModel, "get_correct_attn_implementation")
    def _(original: Original, model: Any, requested_attention: str | None, *rest: Any, **options: Any) -> str:
        # Any other model would run its own eager code on masks that are not made for it.
        if requested_attention == NAME and not (
            model._can_set_attn_implementation() and (model._supports_sdpa or model._supports_flash_attn)
        ):
            raise ValueError(
                f'{type(model).__name__} has attention of its own, which "{NAME}" cannot replace. '
                "Load it without attn_implementation."
            )
        return original(model, requested_attention, *rest, **options)


def _add_as_flash(modeling_utils: Any, patch: Patcher) -> None:
    """Without the interface a model knows three names, so the request becomes flash attention's."""
    serve_flash_attention(modeling_utils, patch, None)

    @patch.around(modeling_utils.PreTrainedModel, "_autoset_attn_implementation")
    def _(original: Original, cls: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        if config._attn_implementation == NAME:
            config._attn_implementation = FLASH
        return original(cls, config, *arguments, **options)
