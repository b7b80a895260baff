"""`attn_implementation="anydevice"`: our kernels by name, on any machine."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ...patching import Original, Patcher
from ._flash_loading import FLASH, serve_flash_attention
from ._packed_calls import keep_samples_apart
from ._plain_models import PLAIN_MODULES

NAME = "anydevice"


def register_anydevice(modeling_utils: Any, patch: Patcher) -> None:
    has_interface = hasattr(modeling_utils, "AttentionInterface")
    (_add_to_interface if has_interface else _add_as_flash)(modeling_utils, patch)
    name = NAME if has_interface else FLASH
    keep_samples_apart(
        modeling_utils, patch, lambda model, device: model.config._attn_implementation == name, (NAME,)
    )


def _add_to_interface(modeling_utils: Any, patch: Patcher) -> None:
    from ._attention_function import anydevice_attention
    from ._patterns import describe_masks

    masking = importlib.import_module("transformers.masking_utils")
    builders = masking.ALL_MASK_ATTENTION_FUNCTIONS
    modeling_utils.AttentionInterface.register(NAME, anydevice_attention)
    builders.register(NAME, lambda **options: builders["sdpa"](**options))
    described: set[str] = set()

    @patch.around(modeling_utils.PreTrainedModel, "get_correct_attn_implementation")
    def _(
        original: Original, model: Any, requested_attention: str | None, *arguments: Any, **options: Any
    ) -> str:
        if requested_attention == NAME:
            # Any other model would run its own eager code on masks that are not made for it.
            if not (
                model._can_set_attn_implementation() and (model._supports_sdpa or model._supports_flash_attn)
            ):
                raise ValueError(
                    f'{type(model).__name__} has attention of its own, which "{NAME}" cannot replace. '
                    "Load it without attn_implementation."
                )
            for name in {base.__module__ for base in type(model).__mro__}.intersection(
                PLAIN_MODULES
            ) - described:
                describe_masks(sys.modules[name], patch, lambda implementation, _: implementation == NAME)
                described.add(name)
        return original(model, requested_attention, *arguments, **options)


def _add_as_flash(modeling_utils: Any, patch: Patcher) -> None:
    """Without the interface a model knows three names, so the request becomes flash attention's."""
    serve_flash_attention(modeling_utils, patch, None)

    @patch.around(modeling_utils.PreTrainedModel, "_autoset_attn_implementation")
    def _(original: Original, cls: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        if config._attn_implementation == NAME:
            config._attn_implementation = FLASH
        return original(cls, config, *arguments, **options)
