"""float64 and float8 in diffusers."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...patching import Condition, Original, Patcher, absent_before, fix
from .._conditions import LACKS_FLOAT64, REFUSES_FLOAT64
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

_OFFLOADING = "diffusers.hooks.group_offloading"
_HOMES = ("guiders", "models", "modular_pipelines", "pipelines", "schedulers")
# A function with one of these has chosen its dtype by the device, or only compares with float64.
_HAS_CHOSEN = ("maybe_adjust_dtype_for_device", "mps", "dynamic_thresholding_ratio")


@fix(
    "diffusers-float64",
    *(f"diffusers.{home}.*" for home in _HOMES),
    prevents="errors",
    symptom="Schedulers, guiders and rotary embeddings in float64 raise, or are rounded to float32.",
    upstream=f"{SOURCE}/schedulers/scheduling_ddim_cogvideox.py",
    when=[LACKS_FLOAT64],
)
def float64_steps(module: Any, backend: Backend, patch: Patcher) -> None:
    from .._float64_steps import guard_moves_of_tables, guard_steps

    guard_steps(module, backend, patch, unless=_HAS_CHOSEN)
    if module.__name__.startswith("diffusers.schedulers."):
        guard_moves_of_tables(module, backend, patch)


@fix(
    "diffusers-float64-buffers",
    "diffusers.models.modeling_utils",
    _OFFLOADING,
    prevents="errors",
    symptom="CogVideoX and others keep a table of positions in float64, and cannot be moved in float32.",
    upstream=f"{SOURCE}/models/embeddings.py",
    when=[REFUSES_FLOAT64],
)
def float64_buffers(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops.narrowing import narrow_buffers_of, when_refused

    def narrow_buffers(original: Original, model: Any, *arguments: Any, **options: Any) -> Any:
        narrow_buffers_of(model, backend)
        return original(model, *arguments, **options)

    def offload(original: Original, model: Any, onload_device: Any, **options: Any) -> Any:
        if backend.owns(onload_device):
            return narrow_buffers(original, model, onload_device, **options)
        return original(model, onload_device, **options)

    if module.__name__ == _OFFLOADING:
        absent_before("diffusers", "0.33")
        patch.around(module, "apply_group_offloading")(offload)
        return
    patch.around(module.ModelMixin, "to")(when_refused(narrow_buffers))
    if placing := sys.modules.get("accelerate.utils.modeling"):
        patch.around(placing, "set_module_tensor_to_device")(when_refused(narrow_buffers))


@fix(
    "layerwise-float8",
    "diffusers.hooks.layerwise_casting",
    prevents="errors",
    symptom="enable_layerwise_casting raises, since the device cannot convert to or from float8.",
    upstream=f"{SOURCE}/hooks/layerwise_casting.py",
    when=[
        Condition(
            lambda backend: backend.is_known_upstream and not backend.converts_float8,
            "this device converts float8, or cannot hold it",
        )
    ],
    releases={"diffusers": ">=0.33"},
)
def layerwise_float8(casting: Any, backend: Backend, patch: Patcher) -> None:
    from . import _float8

    @patch.around(casting.LayerwiseCastingHook, "pre_forward")
    def widen(original: Original, hook: Any, layer: Any, /, *arguments: Any, **options: Any) -> Any:
        _float8.cast(layer, hook.compute_dtype, backend)
        return original(hook, layer, *arguments, **options)

    def narrow(original: Original, hook: Any, layer: Any, *output: Any) -> Any:
        _float8.cast(layer, hook.storage_dtype, backend)
        return original(hook, layer, *output)

    for name in ("initialize_hook", "post_forward"):
        patch.around(casting.LayerwiseCastingHook, name)(narrow)
