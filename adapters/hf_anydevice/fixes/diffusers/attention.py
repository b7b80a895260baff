"""diffusers' attention backends that ask for flash_attn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Patcher, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "diffusers-flash-attention",
    "diffusers.models.attention_dispatch",
    prevents="errors",
    symptom='set_attention_backend("flash") raises unless a vendor\'s flash_attn is installed.',
    upstream=f"{SOURCE}/models/attention_dispatch.py",
    releases={"diffusers": ">=0.35"},
)
def flash_attention(dispatch: Any, backend: Backend, patch: Patcher) -> None:
    if dispatch.flash_attn_func is not None:
        raise NotNeeded("flash_attn is installed")
    from ... import attention

    # diffusers never chooses these backends by itself.
    patch.set(dispatch, "_CAN_USE_FLASH_ATTN", True)
    for name in ("flash_attn_func", "flash_attn_varlen_func"):
        patch.set(dispatch, name, getattr(attention, name))
