"""Adapters with sparse weights, on a device that has no sparse tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, fix
from .._conditions import lacks_sparse

if TYPE_CHECKING:
    from ...backends import Backend

_SHIRA, _FROD = "peft.tuners.shira.layer", "peft.tuners.frod.layer"


@fix(
    "sparse-adapters",
    _SHIRA,
    _FROD,
    prevents="errors",
    symptom="SHiRA and FRoD adapters raise on a device that has no sparse tensors.",
    upstream="https://github.com/huggingface/peft/blob/main/src/peft/tuners/shira/layer.py",
    when=[lacks_sparse("add.Tensor", "mul.Tensor", "addmm")],
    releases={"peft": ">=0.17"},
)
def sparse_adapters(layers: Any, backend: Backend, patch: Patcher) -> None:
    if backend.has_sparse_tensors(
        *(("add.Tensor", "mul.Tensor") if layers.__name__ == _SHIRA else ("addmm",))
    ):
        raise NotNeeded("this device has the sparse operators that this adapter needs")
    if layers.__name__ == _FROD:
        absent_before("peft", "0.20")
    from ...ops.sparse import dense_instead

    def densely(original: Original, *arguments: Any, **options: Any) -> Any:
        with dense_instead(backend):
            return original(*arguments, **options)

    if layers.__name__ == _SHIRA:
        patch.around(layers.Linear, "get_delta_weight")(densely)
        return
    patch.around(layers.Linear, "_get_frod_tensors")(densely)

    @patch.around(layers.Linear, "_sparse_activation_mm")
    def multiply(original: Original, self: Any, activations: Any, matrix: Any) -> Any:
        return original(self, activations, matrix) if matrix.is_sparse else activations @ matrix.T
