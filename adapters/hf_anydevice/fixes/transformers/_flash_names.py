"""The names under which transformers is asked for flash attention, and the kernel that each leads to."""

from __future__ import annotations

import re
from typing import Any

from ...backends import Backend
from ...cuda_compat.remote import imports

FLASH = "flash_attention_2"
PAGED = "paged|"
_RELEASES = (FLASH, "flash_attention_3", "flash_attention_4")
# OWNER/REPOSITORY[@REVISION][:FUNCTION]. Kernels such as flash-mla and flash-sparse-attn do other work.
_HUB_KERNEL = re.compile(r"[^/:|]+/[^/:@]*flash[-_]?(attn|attention|sdpa)[^/:]*(:[^/:]+)?")
# A model that lists its kernels needs more than flash_attn 2 has. This one adds sinks, which we have too.
_KERNEL_WITH_SINKS = "flash_attention_4"


def lacks_flash_attn() -> bool:
    """Whether no working flash_attn is installed. Asking may start the driver."""
    from transformers.utils import is_flash_attn_2_available

    return not (is_flash_attn_2_available() and imports.real_one_imports())


def is_flash(name: object) -> bool:
    """Whether this names a release of flash attention, or a build of one on the Hub."""
    plain = str(name).removeprefix(PAGED)
    return plain in _RELEASES or is_hub_kernel(plain)


def is_hub_kernel(name: str) -> bool:
    return _HUB_KERNEL.fullmatch(name) is not None


def is_installed(name: str) -> bool:
    """Whether transformers finds the package of this release of flash attention."""
    from transformers import utils

    if name == FLASH:
        return not lacks_flash_attn()
    return getattr(utils, f"is_flash_attn_{name.rpartition('_')[2]}_available", bool)()


def can_serve(model: Any) -> bool:
    """Whether the model runs on flash_attn 2's functions: the vendor's if they are there, and else ours."""
    if not (model._supports_flash_attn or getattr(model, "_supports_flash_attn_2", False)):
        return False
    kernels = getattr(model, "_compatible_flash_implementations", None) or [FLASH]
    return FLASH in kernels or (_KERNEL_WITH_SINKS in kernels and lacks_flash_attn())


def upstream_kernel(model: Any, name: str, flash_utils: Any, backend: Backend | None) -> str | None:
    """What transformers would load for this name, if that may run here."""
    from transformers.utils import is_kernels_available

    # Beside an idle plug-in, the device is NVIDIA's.
    device = backend.name if backend and backend.is_available() else "cuda"
    offered = getattr(model, "_compatible_flash_implementations", None) or [name]
    for candidate in [name] if name in offered else offered:
        if (candidate == name and is_hub_kernel(name)) or is_installed(candidate):
            return candidate
        kernel = getattr(flash_utils, "FLASH_ATTN_KERNEL_FALLBACK", {}).get(candidate, candidate)
        if device in getattr(flash_utils, "FLASH_ATTN_KERNEL_DEVICES", {}).get(kernel, ()):
            return kernel if is_kernels_available() else None
    return None


def rename_in_parts(config: Any, old: str, new: str) -> None:
    """A request is copied to each part's config, and a part that is a plain module never checks its own."""
    for key in getattr(config, "sub_configs", ()):
        if (part := getattr(config, key, None)) is not None:
            if getattr(part, "_attn_implementation", None) == old:
                part._attn_implementation_internal = new
            rename_in_parts(part, old, new)
