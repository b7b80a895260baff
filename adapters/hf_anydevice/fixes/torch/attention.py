"""torch's scaled_dot_product_attention, where a device's kernels fall short."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, fix

if TYPE_CHECKING:
    from collections.abc import Callable

    from ...backends import Backend


@fix(
    "sdpa-forward-kernel",
    "torch",
    symptom="Attention raises on dropout when no gradient is needed, as in frozen layers or under reentrant "
    "checkpointing, and on some releases turns left-padded batches to NaN.",
    devices="MPS",
    versions="all",
    upstream="https://github.com/pytorch/pytorch/issues/156707",
)
def forward_kernel(torch: Any, backend: Backend, patch: Patcher) -> None:
    if backend.drops_attention_without_grad:
        raise NotNeeded("this device has no kernel of its own for inputs that need no gradient")
    _route(torch, backend, patch, lambda calls: calls.around_forward_kernel)


# After the fix above, so that it is asked first: both passes of a checkpoint must take the same kernel.
@fix(
    "sdpa-memory",
    "torch",
    symptom="Attention that the device cannot fuse keeps the whole score matrix, so long inputs run out of "
    "memory.",
    devices="all, wherever torch would take its math kernel",
    versions="all",
    upstream="https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/transformers/attention.cpp",
)
def memory(torch: Any, backend: Backend, patch: Patcher) -> None:
    _route(torch, backend, patch, lambda calls: calls.tiled_if_long)


def _route(torch: Any, backend: Backend, patch: Patcher, choose: Callable[[Any], Original]) -> None:
    from . import _sdpa_calls

    serve, device_type = choose(_sdpa_calls), backend.device_type

    @patch.around(torch.nn.functional, "scaled_dot_product_attention")
    def _(original: Original, *arguments: Any, **options: Any) -> Any:
        call = _sdpa_calls.read(arguments, options, device_type)
        out = None if call is None else serve(original, call)
        return original(*arguments, **options) if out is None else out

    _make_dynamo_look_again()
    patch.on_undo(_make_dynamo_look_again)
    # TorchScript knows the function by identity, and has no source to compile in its place.
    torch.jit._builtins._register_builtin(
        torch.nn.functional.scaled_dot_product_attention, "aten::scaled_dot_product_attention"
    )


def _make_dynamo_look_again() -> None:
    """It lists torch's functions by identity, once, and cannot trace one that is not on the list."""
    if list_rules := getattr(sys.modules.get("torch._dynamo.trace_rules"), "get_torch_obj_rule_map", None):
        list_rules.cache_clear()
