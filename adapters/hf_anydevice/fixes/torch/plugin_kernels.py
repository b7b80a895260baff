"""Kernels that a plug-in has, but that fail on what transformers gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Patcher, fix
from .._plugins import imported_plugin

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "plugin-faulty-kernels",
    "torch",
    symptom="The loss counts ignored labels and, on some drivers, softmax is wrong, with no error; "
    "a key-value cache raises.",
    devices="OpenCL",
    versions="pytorch_ocl 0.2.0",
    upstream="https://github.com/artyom-beilis/pytorch_dlprim/blob/master/src/loss_ops.cpp",
)
def avoid_faulty_kernels(torch: Any, backend: Backend, patch: Patcher) -> None:
    plugin = imported_plugin()
    if not plugin.has_faulty_kernels:
        raise NotNeeded("no kernel of this plug-in is known to be faulty")
    from ...backends import probes
    from ._faulty_kernels import KERNELS

    library = torch.library.Library("aten", "IMPL")
    patch.on_undo(library._destroy)
    # The plug-in's kernels are those of the `out=` forms, so they stay in place and can still be called.
    for name, kernel in KERNELS.items():
        if not probes.has_kernel(name):
            library.impl(name, kernel, "PrivateUse1")
