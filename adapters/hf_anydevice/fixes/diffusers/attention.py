"""diffusers' attention backends and switches that ask for another package's kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._messages import warn_once
from ...patching import NotNeeded, Original, Patcher, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# The backend that stands in for each, and takes the same arguments. Sage attention approximates "native".
_STAND_INS = {
    **dict.fromkeys(("flash_hub", "flash_4_hub", "_flash_3", "_flash_3_hub", "aiter_fa2_hub"), "flash"),
    **dict.fromkeys(("_flash_varlen_3", "_flash_3_varlen_hub", "xformers"), "native"),
    **dict.fromkeys(("sage", "sage_varlen", "sage_hub", "sage_blackwell_hub", "aiter_sage_hub"), "native"),
}
# No other backend takes both a window and a mask with gaps, so this one is handed our kernel.
_VARLEN_HUB = "flash_varlen_hub"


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


@fix(
    "diffusers-attention-backends",
    "diffusers.models.attention_dispatch",
    prevents="errors",
    symptom="set_attention_backend raises for flash attention 3, xformers, Sage and the Hub's kernels.",
    upstream=f"{SOURCE}/models/attention_dispatch.py",
    releases={"diffusers": ">=0.35"},
)
def attention_backends(dispatch: Any, backend: Backend, patch: Patcher) -> None:
    functions = dispatch._AttentionBackendRegistry._backends
    replaced: set[str] = set()

    def load_or_replace(original: Original, name: Any) -> None:
        if name.value in replaced:
            return
        try:
            original(name)
        except Exception as error:  # no package, no network, or no build for this device
            if name.value == _VARLEN_HUB:
                from ...attention import flash_attn_varlen_func

                patch.set(dispatch._HUB_KERNELS_REGISTRY[name], "kernel_fn", flash_attn_varlen_func)
            elif name.value in _STAND_INS:
                patch.set_item(functions, name, functions[type(name)(_STAND_INS[name.value])])
            else:
                raise
            replaced.add(name.value)
            stand_in = _STAND_INS.get(name.value, "flash")
            warn_once(f"{name.value} did not load ({error!r:.300}), so {stand_in} attention runs instead.")

    patch.around(dispatch, "_check_attention_backend_requirements")(load_or_replace)
    if hasattr(dispatch, "_maybe_download_kernel_for_backend"):
        patch.around(dispatch, "_maybe_download_kernel_for_backend")(load_or_replace)
    # diffusers does not check the one that DIFFUSERS_ATTN_BACKEND names.
    if (default := dispatch._AttentionBackendRegistry._active_backend).value in _STAND_INS:
        dispatch._check_attention_backend_requirements(default)


@fix(
    "diffusers-xformers",
    "diffusers.models.attention_processor",
    "diffusers.models.attention",
    prevents="errors",
    symptom="enable_xformers_memory_efficient_attention() asks for xformers, which needs NVIDIA's GPUs.",
    upstream=f"{SOURCE}/models/attention_processor.py",
    releases={"diffusers": ">=0.35"},
)
def xformers(module: Any, backend: Backend, patch: Patcher) -> None:
    layer = module.Attention if module.__name__.endswith("processor") else module.AttentionModuleMixin

    @patch.around(layer, "set_use_memory_efficient_attention_xformers")
    def _(original: Original, self: Any, is_wanted: bool, **options: Any) -> None:
        can_run = module.is_xformers_available() and backend.poses_as_cuda
        if not is_wanted or can_run or not backend.is_available():
            return original(self, is_wanted, **options)
        warn_once("xformers cannot run here. torch's attention stays, and runs tiled where it would not fit.")
