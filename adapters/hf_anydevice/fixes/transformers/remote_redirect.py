"""The one part of the redirect that nobody has to ask for."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...patching import Patcher, fix
from .._conditions import NOT_CUDA
from .remote_imports import LOADERS, UPSTREAM

if TYPE_CHECKING:
    from ...backends import Backend
    from ...cuda_compat.remote.loading import Source


@fix(
    "remote-code-redirect",
    *LOADERS,
    symptom="A trust_remote_code model that calls .cuda(), opens CUDA streams or asserts CUDA raises.",
    upstream=UPSTREAM,
    when=[NOT_CUDA],
)
def remote_code_redirect(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...cuda_compat.remote.loading import prepare_files

    @functools.cache
    def helper() -> object:
        from ...cuda_compat.remote.helper import Helper

        return Helper(backend, patch)

    def prepare(source: Source) -> None:
        import torch

        # A plug-in can stand idle beside an NVIDIA GPU, and then "cuda" means that.
        if not (torch.backends.cuda.is_built() and torch.cuda.is_available()):
            from ...cuda_compat.remote.rewrite import HELPER, rewrite

            if rewrite(source, must_block=not backend.copies_safely_without_blocking):
                vars(source.module)[HELPER], source.is_rewritten = helper(), True

    prepare_files(module, __name__, prepare, patch)
