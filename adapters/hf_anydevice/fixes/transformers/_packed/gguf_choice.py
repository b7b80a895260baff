"""Takes over the load of a GGUF file that is to stay packed."""

from __future__ import annotations

import contextlib
import copy
from typing import TYPE_CHECKING, Any

from .... import _variables
from ....patching import Original, Patcher
from . import choice

if TYPE_CHECKING:
    from ....backends import Backend


def take_gguf(stock: Any, new_quantizer: Any, backend: Backend, patch: Patcher) -> None:
    """The choice waits for the dtype, and stock reads the header only if the load stays its own."""
    from transformers import modeling_gguf_pytorch_utils as legacy
    from transformers.integrations.gguf import kernels, reader

    @patch.around(stock, "read_header")
    def wait(original: Original, self: Any, path: str) -> None:
        if not hasattr(self, choice.CANDIDATE):
            return original(self, path)
        setattr(self, choice.CANDIDATE, (getattr(self, choice.CANDIDATE), path))

    @patch.around(stock, "update_dtype")
    def decide(original: Original, self: Any, dtype: Any) -> Any:
        if not hasattr(self, choice.CANDIDATE):
            return original(self, dtype)
        import torch

        from .gguf import GgufFile, NewerType

        request, path = vars(self).pop(choice.CANDIDATE)
        chosen = dtype or torch.get_default_dtype()
        with contextlib.suppress(NewerType):
            file = GgufFile(path)
            if not file.is_read_by_stock:
                choice.become(self, new_quantizer(request, choice.packs_what_stock_refuses(request)))
                return chosen
            if file.types and choice.packs_what_stock_loads(
                request, file.elements * chosen.itemsize, backend
            ):
                # Stock's kernels are faster, but cannot train. So the switch still chooses our layers.
                is_asked = _variables.keeps_weights_packed(default=False)
                if is_asked or not (file.has_conversions and kernels.get_gguf_kernel()):
                    choice.become(self, new_quantizer(request))
                    return chosen
        self.read_header(path)
        if not self.supported and choice.goes_to_device(request.device_map, backend):
            # Stock expands this file, and would still refuse to train or save the model as a quantized one.
            self.quantization_config = copy.copy(self.quantization_config)
            self.quantization_config.dequantize = True
        return original(self, dtype)

    def name_the_damage(original: Original, path: str, **options: Any) -> Any:
        try:
            return original(path, **options)
        except Exception:
            from .gguf import read_header

            read_header(path)
            raise

    patch.around(reader, "read_gguf_metadata")(name_the_damage)
    patch.around(legacy, "load_gguf_checkpoint")(name_the_damage)
