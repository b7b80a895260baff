"""The one part of the redirect that nobody has to ask for."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...fixes.remote.imports import LOADERS, UPSTREAM
from ...patching import NotNeeded, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend
    from ...fixes.remote._loading import Source


@fix(
    "remote-code-redirect",
    *LOADERS,
    symptom="A trust_remote_code model that calls .cuda(), opens CUDA streams or asserts CUDA raises.",
    devices="MPS, MLU, plug-ins",
    versions="all",
    upstream=UPSTREAM,
)
def remote_code_redirect(module: Any, backend: Backend, patch: Patcher) -> None:
    if backend.poses_as_cuda:
        raise NotNeeded("this device answers to CUDA's names")
    from ...fixes.remote._loading import prepare_files

    @functools.cache
    def helper() -> object:
        from ._helper import Helper

        return Helper(backend, patch)

    def prepare(source: Source) -> None:
        import torch

        # A plug-in can stand idle beside an NVIDIA GPU, and then "cuda" means that.
        if not (torch.backends.cuda.is_built() and torch.cuda.is_available()):
            from ._rewrite import HELPER, rewrite

            if rewrite(source, must_block=not backend.copies_safely_without_blocking):
                vars(source.module)[HELPER], source.is_rewritten = helper(), True

    prepare_files(module, __name__, prepare, patch)
