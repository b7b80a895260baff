"""A kernel that torch leaves to each plug-in, and that they lack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...ops.kernels import kernel_library
from ...patching import NotNeeded, Patcher, fix
from .._conditions import PLUGIN, imported_plugin

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "plugin-tied-weights",
    "torch",
    prevents="wrong results",
    symptom="Moving a model to the device unties its weights and cuts off its optimizer, with no error.",
    upstream="https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py",
    when=[PLUGIN],
)
def keep_parameters_on_move(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ...backends import probes

    places = ("cpu", imported_plugin().device_type)
    # Unless this says yes, `Module.to` gives each module new parameters. torch knows only its own devices.
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    if probes.has_kernel("_has_compatible_shallow_copy_type"):
        raise NotNeeded("the plug-in keeps parameters when a model moves")

    def is_plain(tensor: Any) -> bool:
        is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
        return is_dense and tensor.device.type in places and torch._C._has_storage(tensor)

    def can_swap_data(tensor: Any, other: Any) -> bool:
        return (is_plain(tensor) and is_plain(other)) or operator.decompose(tensor, other)

    library = kernel_library(torch, patch)
    library.impl(operator, can_swap_data, "PrivateUse1")
