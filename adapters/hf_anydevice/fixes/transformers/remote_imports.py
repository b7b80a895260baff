"""Packages of NVIDIA kernels that remote code imports."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ...cuda_compat.packages import PACKAGES
from ...patching import Original, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend

UPSTREAM = "https://github.com/huggingface/transformers/blob/main/src/transformers/dynamic_module_utils.py"
_TRANSFORMERS = "transformers.dynamic_module_utils"
# Where remote code is loaded, and the package that holds it, which a spawned worker imports by itself.
LOADERS = (_TRANSFORMERS, "diffusers.utils.dynamic_modules_utils", "transformers_modules")


@fix(
    "flash-attention-remote-code",
    *LOADERS,
    symptom="A trust_remote_code model that imports flash_attn does not load.",
    upstream=UPSTREAM,
)
def flash_attention(module: Any, backend: Backend, patch: Patcher) -> None:
    _serve(PACKAGES[:1], module, patch)


@fix(
    "remote-code-imports",
    *LOADERS,
    symptom="A trust_remote_code model that imports triton, xformers, mamba_ssm or apex does not load.",
    upstream=UPSTREAM,
)
def other_packages(module: Any, backend: Backend, patch: Patcher) -> None:
    _serve(PACKAGES[1:], module, patch)


def _serve(packages: Collection[str], module: Any, patch: Patcher) -> None:
    from ...cuda_compat.remote import imports, loading

    for package in packages:
        patch.set_item(imports.served, package, None)
    loading.prepare_files(module, packages, lambda source: imports.prepare(source, packages, patch), patch)
    if module.__name__ == _TRANSFORMERS:

        @patch.around(module, "get_imports")
        def without_ours(original: Original, *arguments: Any, **options: Any) -> list[str]:
            return [name for name in original(*arguments, **options) if name not in packages]
