"""Models whose own code (`trust_remote_code`) needs CUDA, or packages that exist only for NVIDIA GPUs."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..._variables import redirect_is_on
from ...cuda_compat.packages import PACKAGES
from ...patching import Original, Patcher, fix
from .._conditions import NOT_CUDA, REFUSES_FLOAT64

if TYPE_CHECKING:
    import ast
    from types import ModuleType

    from ...backends import Backend

_UPSTREAM = "https://github.com/huggingface/transformers/blob/main/src/transformers/dynamic_module_utils.py"
_TRANSFORMERS = "transformers.dynamic_module_utils"
# The libraries' loaders of remote code, and the package that holds it, which unpickling imports directly.
_LOADERS = (_TRANSFORMERS, "diffusers.utils.dynamic_modules_utils", "transformers_modules")


@fix(
    "flash-attention-remote-code",
    *_LOADERS,
    prevents="errors",
    symptom="A trust_remote_code model that imports flash_attn does not load.",
    upstream=_UPSTREAM,
)
def flash_attention(module: Any, backend: Backend, patch: Patcher) -> None:
    _serve(PACKAGES[:1], module, patch)


@fix(
    "remote-code-imports",
    *_LOADERS,
    prevents="errors",
    symptom="A trust_remote_code model that imports triton, xformers, mamba_ssm or apex does not load.",
    upstream=_UPSTREAM,
)
def other_packages(module: Any, backend: Backend, patch: Patcher) -> None:
    _serve(PACKAGES[1:], module, patch)


def _serve(packages: Collection[str], module: Any, patch: Patcher) -> None:
    from ...cuda_compat.remote import assertions, imports, loading

    def edit(remote: ModuleType, tree: ast.Module) -> None:
        imports.serve_imports(remote, tree)
        # Code that only tried Triton gains nothing from kernels that cannot be launched.
        for package in imports.served.keys() - {"triton"}:
            assertions.supply_package(remote, tree, package, patch)

    for package in packages:
        patch.set_item(imports.served, package, None)
    loading.edit_files(module, "imports", edit, patch)
    if module.__name__ == _TRANSFORMERS:

        @patch.around(module, "get_imports")
        def without_ours(original: Original, *arguments: Any, **options: Any) -> list[str]:
            return [name for name in original(*arguments, **options) if name not in packages]


@fix(
    "remote-code-redirect",
    *_LOADERS,
    prevents="errors",
    symptom="A trust_remote_code model that calls .cuda(), opens CUDA streams or moves float64 raises.",
    upstream=_UPSTREAM,
    when=[NOT_CUDA],
)
def remote_code_redirect(module: Any, backend: Backend, patch: Patcher) -> None:
    from ...cuda_compat.remote.loading import edit_files

    @functools.cache
    def helper() -> Any:
        from ...cuda_compat.remote.helper import Helper

        return Helper(backend, patch)

    def edit(remote: ModuleType, tree: ast.Module) -> None:
        import torch

        from ...cuda_compat.remote import assertions, cuda_calls, syntax

        # A plug-in may be imported on a machine with an NVIDIA GPU, and then "cuda" works as it is.
        if torch.backends.cuda.is_built() and torch.cuda.is_available():
            return
        cuda_calls.avoid_device_faults(tree, must_block=not backend.copies_safely_without_blocking)
        assertions.accept_device(remote, tree, backend.device_type)
        if redirect_is_on():  # which serves the CUDA calls of all code
            return
        cuda_calls.CudaCalls(tree).visit(tree)
        if REFUSES_FLOAT64.holds(backend):
            cuda_calls.Float64Moves(tree).visit(tree)
        if cuda_calls.HELPER in (names := syntax.words(tree)):
            vars(remote)[cuda_calls.HELPER] = helper()
            if "runtime" in names:
                helper().prepare_runtime()

    edit_files(module, "cuda", edit, patch)


@fix(
    "remote-code-float64-buffers",
    "transformers.modeling_utils",
    prevents="errors",
    symptom="A trust_remote_code model that keeps a table in a float64 buffer cannot be moved to the device.",
    upstream="https://github.com/pytorch/pytorch/issues/148670",
    when=[REFUSES_FLOAT64],
)
def float64_buffers(modeling: Any, backend: Backend, patch: Patcher) -> None:
    from ...cuda_compat.remote.loading import PACKAGES as REMOTE
    from ...ops.float64 import NARROW, names_float64
    from ...ops.narrowing import narrow_buffers_of, when_refused

    def narrow_buffers(original: Original, model: Any, *arguments: Any, **options: Any) -> Any:
        is_wide_model = any(weight.dtype in NARROW for weight in model.parameters())
        is_wanted = is_wide_model or names_float64(original, arguments, options)
        if not is_wanted and any(type(layer).__module__.startswith(REMOTE) for layer in model.modules()):
            narrow_buffers_of(model, backend)
        return original(model, *arguments, **options)

    # transformers' own `to` has borrowed this method's name, so pickle would not find a replacement of it.
    patch.around(modeling.nn.Module, "to")(when_refused(narrow_buffers))
