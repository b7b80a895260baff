"""Sparse embeddings from a device that has no sparse tensors."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, absent_before, fix
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "sparse-embeddings",
    "sentence_transformers",
    symptom="SparseEncoder.encode raises on a device that has no sparse tensors.",
    devices="MLU, plug-ins, MPS on older torch",
    versions="sentence-transformers 5 and later",
    upstream=f"{SOURCE}/sparse_encoder/model.py",
)
def sparse_embeddings(library: Any, backend: Backend, patch: Patcher) -> None:
    if backend.has_sparse_tensors():
        raise NotNeeded("this device has sparse tensors")
    absent_before("sentence_transformers", "5")
    from ...ops.sparse import sparse_on_cpu

    @patch.around(library.SparseEncoder, "encode")
    def encode(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
        is_ours = backend.owns(self.device) or backend.owns(options.get("device"))
        with sparse_on_cpu(backend) if is_ours else contextlib.nullcontext():
            return original(self, *arguments, **options)
