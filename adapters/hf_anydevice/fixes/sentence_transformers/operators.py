"""Sparse embeddings from a device that has no sparse tensors."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ...patching import Original, Patcher, fix
from .._conditions import lacks_sparse
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "sparse-embeddings",
    "sentence_transformers",
    prevents="errors",
    symptom="SparseEncoder.encode raises on a device that has no sparse tensors.",
    upstream=f"{SOURCE}/sparse_encoder/model.py",
    when=[lacks_sparse("cat")],
    releases={"sentence_transformers": ">=5"},
)
def sparse_embeddings(library: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops.sparse import sparse_on_cpu

    @patch.around(library.SparseEncoder, "encode")
    def encode(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        is_ours = backend.owns(self.device) or backend.owns(options.get("device"))
        with sparse_on_cpu(backend) if is_ours else contextlib.nullcontext():
            return original(self, *arguments, **options)
