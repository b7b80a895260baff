"""Position embeddings that mean to leave mixed precision, and name the CPU in place of the device."""

from __future__ import annotations

import functools
import re
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..._releases import has_reached
from ...patching import Condition, Original, Patcher, fix
from .._conditions import HAS_AUTOCAST
from .._modules import MODEL_FILES, classes_of, visit_model_files

if TYPE_CHECKING:
    from ...backends import Backend

_POSITIONS = re.compile(r"(Rota(to)?ry|Ro[pP][eE]|ParakeetEncoderRel)\w*(Embedding|Encoding)|Rotary$")
# Its router is kept out of mixed precision in the same mistaken way.
_ROUTED = "Ernie4_5_MoeSparseMoeBlock"


@fix(
    "rotary-autocast",
    *MODEL_FILES,
    prevents="wrong results",
    symptom="Under mixed precision, the rotary embeddings of remote code, and of transformers before 5.27, "
    "lose their positions, with no error.",
    upstream="https://github.com/huggingface/transformers/pull/29439",
    when=[
        Condition(lambda backend: backend.is_taken_for_cpu_in_autocast, "models name this device rightly"),
        HAS_AUTOCAST,
    ],
)
def rotary_autocast(module: Any, backend: Backend, patch: Patcher) -> None:
    def visit(model_file: ModuleType) -> None:
        for layer in classes_of(model_file):
            if "forward" in vars(layer) and _POSITIONS.search(layer.__name__):
                patch.around(layer, "forward")(_in_full_precision(backend.device_type))
            elif layer.__name__ == _ROUTED:
                patch.around(layer, "forward")(_routing_in_full_precision(backend.device_type))

    if not (module.__name__.startswith("transformers.models.") and has_reached("transformers", "5.27")):
        visit_model_files(module, patch, visit)


@functools.cache
def _in_full_precision(device_type: str) -> Original:
    import torch

    def forward(original: Original, self: Any, /, *arguments: Any, **options: Any) -> Any:
        # One that holds layers does more than compute positions, and those layers count on autocast.
        if not torch.is_autocast_enabled(device_type) or getattr(self, "_modules", None):
            return original(self, *arguments, **options)
        with torch.autocast(device_type, enabled=False):
            return original(self, *arguments, **options)

    return forward


def _routing_in_full_precision(device_type: str) -> Original:
    import torch

    from ...ops.replacing import Replacing

    def forward(original: Original, self: Any, /, *arguments: Any, **options: Any) -> Any:
        def linear(stock: Original, inputs: Any, weight: Any, *bias: Any) -> Any:
            if weight is not self.gate.weight:
                return stock(inputs, weight, *bias)
            with torch.autocast(device_type, enabled=False):
                return stock(inputs, weight.to(inputs.dtype), *bias)

        if not torch.is_autocast_enabled(device_type):
            return original(self, *arguments, **options)
        with Replacing({torch.nn.functional.linear: linear}):
            return original(self, *arguments, **options)

    return forward
