"""Kernels that a plug-in lacks, or that fail on what transformers gives them."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any

from ...ops.kernels import kernel_library, override, stock_kernel
from ...patching import NotNeeded, Patcher, fix
from .._conditions import PLUGIN, imported_plugin

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "plugin-faulty-kernels",
    "torch",
    symptom="The loss counts ignored labels and, on some drivers, softmax is wrong, with no error; "
    "generate, checkpointing and dividing integers raise.",
    upstream="https://github.com/artyom-beilis/pytorch_dlprim/blob/master/src/loss_ops.cpp",
    when=[PLUGIN],
)
def avoid_faulty_kernels(torch: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()
    if not plugin.has_faulty_kernels:
        raise NotNeeded("no kernel of this plug-in is known to be faulty")
    from ...backends import probes
    from ._faulty_kernels import KERNELS

    library = kernel_library(torch, patch)
    # The plug-in's kernels are those of the `out=` forms, so they stay in place and can still be called.
    for name, kernel in KERNELS.items():
        if not probes.has_kernel(name):
            library.impl(name, kernel, "PrivateUse1")
    # Its backward reads the saved tensors twice, which non-reentrant checkpointing forbids.
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear", "AutogradPrivateUse1"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            library.impl("linear", torch.ops.aten.linear.default.decompose, "AutogradPrivateUse1")


@fix(
    "plugin-type-promotion",
    "torch",
    symptom="A boolean tensor plus a number loses the booleans, and integers that are clamped to a fraction "
    "stay integers, with no error.",
    upstream="https://github.com/zainsharief/torchvulkan",
    when=[PLUGIN],
)
def promote_first_operand(torch: Any, backend: Backend, patch: Patcher) -> None:
    if imported_plugin().promotes_first_operand:
        raise NotNeeded("this plug-in is not known to mix dtypes wrongly")
    from ...ops import schemas
    from . import _promotion

    library = kernel_library(torch, patch)
    for name, promoting in _promotion.KERNELS.items():
        operator = schemas.operator(name)
        kernel = functools.partial(promoting, stock_kernel(operator, "PrivateUse1"))
        override(library, operator, kernel, "PrivateUse1", with_keyset=True)


@fix(
    "plugin-tied-weights",
    "torch",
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
