"""trl's loss reads the head's weight, which would expand a packed head for good."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "packed-head",
    "trl.trainer.utils",
    prevents="out of memory",
    symptom="Training a packed model with trl expands its embeddings and its head for good.",
    upstream="https://github.com/huggingface/trl/blob/v1.20.0/trl/trainer/utils.py",
    releases={"transformers": ">=5.27", "trl": ">=1.20"},
)
def packed_head(utils: Any, backend: Backend, patch: Patcher) -> None:
    from torch.nn import Parameter

    from ...memory.packed import layers

    @contextlib.contextmanager
    def expanded(aligned: Any, layer: layers.Packed) -> Iterator[None]:
        with aligned, layers.lending([layer], lambda matrix: Parameter(matrix.values(), requires_grad=False)):
            yield

    # trl reads the head inside this block, in which accelerate lends an offloaded layer its weights.
    @patch.around(utils, "align_module_device")
    def lend(original: Original, module: Any, **options: Any) -> Any:
        aligned = original(module, **options)
        return expanded(aligned, module) if isinstance(module, layers.PackedLinear) else aligned

    @patch.around(utils, "compute_flops_per_token")
    def count(original: Original, model: Any, length: int) -> Any:
        with layers.lending(layers.packed_layers(model)):
            return original(model, length)
