"""Work that takes many operator calls, or a slow kernel, on a device where each call is dear."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

_MODELS = "transformers.models.*"


def _retire_unless_calls_are_dear(backend: Backend) -> None:
    if not backend.compiles_each_shape:
        raise NotNeeded("no measurement shows that this is slow on this device")


@fix(
    "stacked-clipping",
    "torch",
    symptom="Gradient clipping makes two calls for each parameter.",
    devices="MPS",
    versions="torch 2.6 and later",
    upstream="https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/utils/clip_grad.py",
)
def stacked_clipping(torch: Any, backend: Backend, patch: Patcher) -> None:
    _retire_unless_calls_are_dear(backend)
    from ...backends.probes import has_kernel

    if has_kernel("_foreach_norm.Scalar", backend.device_type):
        raise NotNeeded("this device has kernels for lists of tensors")
    absent_before("torch", "2.6")
    from ._clipping import measuring, scaling

    # torch.nn.utils has both under other names.
    clipping, aliases = torch.nn.utils.clip_grad, [vars(torch.nn.utils)]
    patch.around(clipping, "_get_total_norm", aliases)(measuring(backend.device_type))
    patch.around(clipping, "_clip_grads_with_norm_", aliases)(scaling(backend.device_type))


@fix(
    "fused-norms",
    _MODELS,
    symptom="Each RMS norm takes six calls or more, where the device has one kernel.",
    devices="MPS",
    versions="torch 2.8 and later",
    upstream=f"{SOURCE}/models/llama/modeling_llama.py",
)
def fused_norms(module: Any, backend: Backend, patch: Patcher) -> None:
    _retire_unless_calls_are_dear(backend)
    absent_before("torch", "2.8")
    if ".modeling_" in module.__name__:
        from .._float64 import functions
        from ._norms import wrapper_for

        for owner, name, method in list(functions(module)):
            is_norm = owner is not module and name in ("forward", "_norm")
            if is_norm and (wrapper := wrapper_for(inspect.unwrap(method), backend.device_type)):
                patch.around(owner, name)(wrapper)


@fix(
    "rolled-rotary",
    _MODELS,
    symptom="Rotary embeddings slice, negate and join each head, and undo all that in the backward pass.",
    devices="MPS",
    versions="all",
    upstream=f"{SOURCE}/models/llama/modeling_llama.py",
)
def rolled_rotary(module: Any, backend: Backend, patch: Patcher) -> None:
    _retire_unless_calls_are_dear(backend)
    from ._functions import wrap, written_as
    from ._rotary import wrapper_for

    function = written_as(module, "apply_rotary_pos_emb")
    if function and (wrapper := wrapper_for(function, backend.device_type)):
        wrap(module, "apply_rotary_pos_emb", wrapper, patch)


@fix(
    "experts-counting",
    "transformers.integrations.moe",
    symptom="A mixture of experts counts its tokens with a histogram kernel that is very slow.",
    devices="MPS",
    versions="transformers 5.27 and later",
    upstream="https://github.com/pytorch/pytorch/issues/198304",
)
def experts_counting(moe: Any, backend: Backend, patch: Patcher) -> None:
    _retire_unless_calls_are_dear(backend)
    absent_before("transformers", "5.27")
    from .._replacing import Replacing
    from ._eager import is_plain
    from ._kernels import count_ids

    @patch.around(moe, "grouped_mm_experts_forward", [moe.ExpertsInterface._global_mapping])
    def forward(original: Original, experts: Any, states: Any, *arguments: Any) -> Any:
        if not is_plain(backend.device_type, states):
            return original(experts, states, *arguments)
        with Replacing({moe.torch.histc: count_ids}):
            return original(experts, states, *arguments)


@fix(
    "triangular-solve",
    _MODELS,
    symptom="Gated delta nets solve many small triangular systems, which the device takes one at a time.",
    devices="MPS",
    versions="transformers 5.27 and later",
    upstream="https://github.com/pytorch/pytorch/pull/196900",
)
def triangular_solve(module: Any, backend: Backend, patch: Patcher) -> None:
    _retire_unless_calls_are_dear(backend)
    absent_before("transformers", "5.27")
    if ".modeling_" not in module.__name__:
        return
    from .._replacing import Replacing
    from ._eager import is_plain
    from ._functions import wrap, written_as
    from ._kernels import Solver

    def solving(original: Original, *arguments: Any, **options: Any) -> Any:
        if not is_plain(backend.device_type, *arguments[:1]):
            return original(*arguments, **options)
        with Replacing({module.torch.linalg.solve_triangular: Solver(backend.device_type)}):
            return original(*arguments, **options)

    for name in list(vars(module)):
        if (function := written_as(module, name)) and "solve_triangular" in function.__code__.co_names:
            wrap(module, name, solving, patch)
