"""Regions that switch autocast off, but name another device than the one they run on."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, calling_frame, fix, is_older

if TYPE_CHECKING:
    from ...backends import Backend

# Is a region of this code, which switches autocast off for this device type, meant for the real device?
_Rule = Callable[[str, CodeType], bool]
_EAGER = "torch"
_COMPILER = "torch._dynamo.variables.ctx_manager"
_TRANSFORMERS = "transformers.utils.generic"


@fix(
    "rotary-autocast",
    _EAGER,
    _COMPILER,
    _TRANSFORMERS,
    symptom="Under mixed precision, rotary embeddings lose their positions, with no error.",
    devices="MPS",
    versions="transformers 4, and remote code copied from it",
    upstream="https://github.com/huggingface/transformers/pull/29439",
)
def rotary_autocast(module: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if not backend.is_taken_for_cpu_in_autocast:
        raise NotNeeded("rotary embeddings switch this device's autocast off")

    def is_meant(device_type: str, code: CodeType) -> bool:
        # The idiom is `x.device.type if x.device.type != "mps" else "cpu"`. Other code means what it says.
        names_both = backend.device_type in code.co_consts and "cpu" in code.co_consts
        return device_type == "cpu" and names_both and torch.is_autocast_enabled(backend.device_type)

    _retarget(module, backend, patch, is_meant)


@fix(
    "full-precision-regions",
    _EAGER,
    _COMPILER,
    _TRANSFORMERS,
    symptom="Steps that a model keeps out of mixed precision on CUDA run in half precision, with no error.",
    devices="MPS, MLU, plug-ins",
    versions="all",
    upstream="https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/models/oneformer/modeling_oneformer.py",
)
def full_precision_regions(module: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    if backend.poses_as_cuda or torch.backends.cuda.is_built():
        raise NotNeeded("a region that names CUDA means what it says here")
    _retarget(
        module, backend, patch, lambda named, _: named == "cuda" and hasattr(torch, backend.device_type)
    )


@fix(
    "compiled-autocast",
    "torch._functorch.aot_autograd",
    symptom="Under torch.compile, autocast also lowers the steps that switched it off, with no error.",
    devices="MPS",
    versions="torch 2.13",
    upstream="https://github.com/pytorch/pytorch/issues/150121",
)
def compiled_autocast(compiler: Any, backend: Backend, patch: Patcher) -> None:
    import torch

    absent_before("torch", "2.4")
    # A compiled graph has its casts built in, so it runs with autocast off: but only if this says it was on.
    if not (backend.is_known_upstream and backend.has_autocast and hasattr(torch, backend.device_type)):
        raise NotNeeded("the compiler knows about this device's autocast")
    was_enabled = torch.is_autocast_enabled(backend.device_type)
    torch.set_autocast_enabled(backend.device_type, True)
    is_noticed = torch._C._is_any_autocast_enabled()
    torch.set_autocast_enabled(backend.device_type, was_enabled)
    if is_noticed:
        raise NotNeeded("the compiler knows about this device's autocast")

    @patch.around(torch._C, "_is_any_autocast_enabled")
    def is_any_enabled(original: Original) -> bool:
        return original() or torch.is_autocast_enabled(backend.device_type)


def _retarget(module: Any, backend: Backend, patch: Patcher, is_meant: _Rule) -> None:
    import torch

    if not backend.has_autocast or torch.__version__ < "2.4":
        raise NotNeeded("the device has no autocast to switch off")

    def target(device_type: str, enabled: bool) -> str:
        if enabled or device_type == backend.device_type:
            return device_type
        caller = calling_frame("torch.amp.", "torch.cuda.amp.", "torch.cpu.amp.", _TRANSFORMERS)
        is_torch = caller.f_globals.get("__name__", "").startswith("torch.")
        return backend.device_type if not is_torch and is_meant(device_type, caller.f_code) else device_type

    if module.__name__ == _EAGER:

        @patch.around(torch.autocast, "__init__")
        def init(
            original: Original,
            self: Any,
            device_type: str,
            dtype: Any = None,
            enabled: bool = True,
            cache_enabled: bool | None = None,
        ) -> None:
            original(self, target(device_type, enabled), dtype, enabled, cache_enabled)

    elif module.__name__ == _COMPILER:
        # The compiler reads the arguments of `autocast` itself, and never runs its `__init__` in the caller.
        @patch.around(module.AutocastModeVariable, "enter")
        def enter(original: Original, region: Any, translator: Any) -> Any:
            device_type, dtype, enabled, cache_enabled = region.target_values
            if not enabled and is_meant(device_type, translator.f_code):
                region.target_values = [backend.device_type, dtype, enabled, cache_enabled]
            return original(region, translator)

    elif not is_older("transformers", "5"):
        # It returns an empty context when the named device's autocast is off already.
        @patch.around(module, "maybe_autocast")
        def maybe_autocast(
            original: Original,
            device_type: str,
            dtype: Any = None,
            enabled: bool = True,
            *rest: Any,
            **options: Any,
        ) -> Any:
            if not torch.compiler.is_compiling():
                device_type = target(device_type, enabled)
            return original(device_type, dtype, enabled, *rest, **options)
