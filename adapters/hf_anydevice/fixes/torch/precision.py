"""Regions of a model that switch autocast off, and that would run in half precision all the same."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, fix
from ...patching.frames import calling_module
from .._conditions import HAS_AUTOCAST, NOT_CUDA

if TYPE_CHECKING:
    from ...backends import Backend

_COMPILER = "torch._dynamo.variables.ctx_manager"
_TRANSFORMERS = "transformers.utils.generic"


@fix(
    "full-precision-regions",
    "torch",
    _COMPILER,
    _TRANSFORMERS,
    prevents="wrong results",
    symptom="Steps that a model keeps out of mixed precision on CUDA run in half precision, with no error.",
    upstream="https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/models/oneformer/modeling_oneformer.py",
    when=[NOT_CUDA, HAS_AUTOCAST],
)
def full_precision_regions(module: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if torch.backends.cuda.is_built():
        raise NotNeeded("this torch has CUDA, so a region that names it means what it says")

    def leaves_cuda(device_type: str, enabled: bool) -> bool:
        return device_type == "cuda" and not enabled and hasattr(torch, backend.device_type)

    def retargeted(original: Original, *arguments: Any, enabled: bool = True, **options: Any) -> Any:
        *before, device_type = arguments
        # torch's own code also switches CUDA's autocast off, to restore a state, and means only CUDA's.
        if (
            leaves_cuda(device_type, enabled)
            and not torch.compiler.is_compiling()
            and not calling_module("torch.amp.", "torch.cuda.amp.", _TRANSFORMERS).startswith("torch.")
        ):
            device_type = backend.device_type
        return original(*before, device_type, enabled=enabled, **options)

    if module.__name__ == _COMPILER:
        # The compiler reads the arguments of `autocast` itself, and never runs its `__init__`.
        @patch.around(module.AutocastModeVariable, "enter")
        def enter(original: Original, region: Any, translator: Any) -> Any:
            device_type, dtype, enabled, cache_enabled = region.target_values
            if leaves_cuda(device_type, enabled):
                region.target_values = [backend.device_type, dtype, enabled, cache_enabled]
            return original(region, translator)

    elif module.__name__ == _TRANSFORMERS:
        absent_before("transformers", "5")
        # It returns an empty context when the named device's autocast is off already.
        patch.around(module, "maybe_autocast")(retargeted)
    else:
        patch.around(torch.autocast, "__init__")(retargeted)


@fix(
    "compiled-autocast",
    "torch._functorch.aot_autograd",
    prevents="wrong results",
    symptom="Under torch.compile, autocast also lowers the steps that switched it off, with no error.",
    upstream="https://github.com/pytorch/pytorch/issues/150121",
    when=[NOT_CUDA, HAS_AUTOCAST],
)
def compiled_autocast(compiler: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    from ...ops.autocast import switched_on

    # A compiled graph has its casts built in, so it runs with autocast off: but only if this says it was on.
    if not (backend.is_known_upstream and hasattr(torch, backend.device_type)):
        raise NotNeeded("the compiler knows about this device's autocast")
    with switched_on(backend.device_type):
        if torch._C._is_any_autocast_enabled():
            raise NotNeeded("the compiler knows about this device's autocast")

    @patch.around(torch._C, "_is_any_autocast_enabled")
    def is_any_enabled(original: Original) -> bool:
        return original() or torch.is_autocast_enabled(backend.device_type)
