"""A kernel for each of bitsandbytes' operators, on every device."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from ... import _variables
from ..._messages import warn_once
from ...patching import NotNeeded, Original, Patcher, fix
from .._conditions import NOT_CUDA, POSES_AS_CUDA

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.51.0/bitsandbytes"
# The functions that try the compiler, and run uncompiled if it raises.
_COMPILED = {
    "bitsandbytes.backends.default.ops": (
        *("_dequantize_4bit_compute", "_dequantize_blockwise_compute"),
        *("_optimizer_precondition_32bit", "_optimizer_update_32bit"),
    ),
    "bitsandbytes.backends.mps.ops": ("_quantize_4bit_compute", "_quantize_blockwise_compute"),
}


@fix(
    "bitsandbytes-kernels",
    "bitsandbytes",
    prevents="errors",
    symptom="The 8-bit and paged optimizers raise, or copy each parameter to the CPU and back at every step.",
    upstream=f"{_SOURCE}/backends/default/ops.py",
    when=[NOT_CUDA],
    releases={"bitsandbytes": ">=0.50"},
)
def bitsandbytes_kernels(library: Any, backend: Backend, patch: Patcher) -> None:
    from . import _kernels

    _kernels.add_missing(library, patch)
    if backend.is_known_upstream:  # another plug-in may lack the search's own operators too
        _kernels.search_without_bucketize(library, backend, patch)


@fix(
    "bitsandbytes-without-binary",
    "bitsandbytes.cuda_specs",
    "bitsandbytes",
    prevents="errors",
    symptom="Where bitsandbytes has no binary for the installed ROCm, importing it prints a traceback, "
    "and 4-bit loads and its optimizers raise.",
    upstream=f"{_SOURCE}/cextension.py",
    when=[POSES_AS_CUDA],
    releases={"bitsandbytes": ">=0.50"},
)
def bitsandbytes_without_binary(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ != "bitsandbytes":  # it is about to load the binary
        logger = logging.getLogger("bitsandbytes.cextension")
        logger.addFilter(_is_not_the_traceback)
        patch.on_undo(lambda: logger.removeFilter(_is_not_the_traceback))
        return
    binary = module.cextension.lib
    if not isinstance(binary, module.cextension.ErrorHandlerMockBNBNativeLibrary):
        patch.retired = "bitsandbytes has a binary for this ROCm"
        return
    from . import _kernels

    notice = (
        f"bitsandbytes could not load its ROCm binary ({binary.error_msg.splitlines()[0]}). "
        "Its kernels in plain torch run on the card instead: they are slower, and page nothing."
    )
    _kernels.add_missing(module, patch)
    _kernels.prefer_portable("CUDA", lambda: warn_once(notice), patch)

    @patch.around(module.optim.optimizer.Optimizer8bit, "get_state_buffer")
    def unpaged(original: Original, self: Any, weight: Any, **options: Any) -> Any:
        is_paged, self.is_paged = self.is_paged, False
        try:
            return original(self, weight, **options)
        finally:
            self.is_paged = is_paged


@fix(
    "bitsandbytes-uncompiled",
    *_COMPILED,
    prevents="out of memory",
    symptom="Where torch.compile cannot serve the device, each 4-bit layer tries it again at every call, "
    "and then takes ten times its expanded size.",
    upstream=f"{_SOURCE}/backends/default/ops.py",
    releases={"bitsandbytes": ">=0.50"},
)
def bitsandbytes_uncompiled(operators: Any, backend: Backend, patch: Patcher) -> None:
    if "mps" in operators.__name__ and backend.device_type != "mps":
        raise NotNeeded("these kernels are for another device")
    from . import _uncompiled

    for name in _COMPILED[operators.__name__]:
        is_expanding = name == "_dequantize_4bit_compute"
        wrapper = _uncompiled.expanding_in_pieces if is_expanding else _uncompiled.plain_unless_compilable
        if name in vars(operators):  # releases differ in which they have
            patch.around(operators, name)(wrapper(backend))


@fix(
    "bitsandbytes-decoding",
    "bitsandbytes",
    symptom="Where bitsandbytes has no kernel, each NF4 layer is expanded for each token. "
    "With HF_ANYDEVICE_KERNELS=1 ours reads it packed.",
    upstream=f"{_SOURCE}/backends/default/ops.py",
    prevents="slowness",
    releases={"bitsandbytes": ">=0.50"},
)
def bitsandbytes_decoding(library: Any, backend: Backend, patch: Patcher) -> None:
    """Only on request, since stock works, and our kernels round differently."""
    import torch

    @patch.around(library, "matmul_4bit")
    def product(original: Original, inputs: Any, codes: Any, state: Any, **options: Any) -> Any:
        is_asked_for = not torch.compiler.is_compiling() and _variables.wants_our_kernels()
        if is_asked_for and state is not None and options.get("out") is None:
            from . import _decoding

            if (result := _decoding.product(inputs, codes, state, options.get("bias"), backend)) is not None:
                return result
        return original(inputs, codes, state, **options)


@fix(
    "bitsandbytes-8bit-moves",
    "bitsandbytes.nn.modules",
    prevents="errors",
    symptom="An 8-bit model that is moved to another device leaves its scales behind, and raises.",
    upstream=f"{_SOURCE}/nn/modules.py",
    releases={"bitsandbytes": ">=0.50"},
)
def bitsandbytes_8bit_moves(layers: Any, backend: Backend, patch: Patcher) -> None:

    # A parent's `to` reaches this, and not the layer's own `to`.
    @patch.around(layers.Linear8bitLt, "_apply")
    def move(original: Original, self: Any, function: Any, **options: Any) -> Any:
        result = original(self, function, **options)
        for holder in (self.weight, self.state):
            codes = getattr(holder, "CB", None)
            if codes is not None and codes.device != self.weight.device and codes.dtype == self.weight.dtype:
                holder.CB, holder.SCB = self.weight.data, holder.SCB.to(self.weight.device)
        return result


def _is_not_the_traceback(record: logging.LogRecord) -> bool:
    """Its cause is told when a kernel is first used: peft imports bitsandbytes for those who use none."""
    return not record.exc_info
