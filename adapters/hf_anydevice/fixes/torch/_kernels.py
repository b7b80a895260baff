"""Registering kernels so that they can be taken back."""

from __future__ import annotations

from typing import Any

from ...patching import Patcher


def aten_library(torch: Any, patch: Patcher) -> Any:
    library = torch.library.Library("aten", "IMPL")
    patch.on_undo(library._destroy)
    return library
