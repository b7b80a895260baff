"""`flash_attention_2`, and code that imports `flash_attn`, where there is no usable build of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import NotNeeded, Original, Patcher, fix, is_older

if TYPE_CHECKING:
    from ...backends import Backend

_SOURCE = "https://github.com/huggingface/transformers/blob/main/src/transformers"


@fix(
    "flash-attention",
    "transformers.modeling_utils",
    symptom='attn_implementation="flash_attention_2" raises unless a vendor\'s flash_attn is installed.',
    devices="all",
    versions="all",
    upstream=f"{_SOURCE}/modeling_flash_attention_utils.py",
)
def flash_attention(modeling_utils: Any, backend: Backend, patch: Patcher) -> None:
    from ._flash_loading import serve_flash_attention

    serve_flash_attention(modeling_utils, patch, backend.name)


@fix(
    "flash-attention-remote-code",
    "transformers.dynamic_module_utils",
    symptom="A trust_remote_code model that imports flash_attn does not load.",
    devices="all",
    versions="all",
    upstream=f"{_SOURCE}/dynamic_module_utils.py",
)
def remote_code(dynamic_module_utils: Any, backend: Backend, patch: Patcher) -> None:
    from . import _flash_imports

    @patch.around(dynamic_module_utils, "get_imports")
    def _(original: Original, *arguments: Any, **options: Any) -> list[str]:
        return [name for name in original(*arguments, **options) if name != "flash_attn"]

    @patch.around(dynamic_module_utils, "get_class_in_module")
    def _(original: Original, *arguments: Any, **options: Any) -> Any:
        _flash_imports.watch_remote_code(patch)
        return original(*arguments, **options)


@fix(
    "flash-attention-autocast",
    "transformers.modeling_flash_attention_utils",
    symptom="Under autocast, flash attention is handed float32: a vendor's kernel refuses it, and ours takes "
    "twice the memory.",
    devices="all but ROCm",
    versions="transformers before 5",
    upstream=f"{_SOURCE}/integrations/flash_attention.py",
)
def flash_autocast(flash_utils: Any, backend: Backend, patch: Patcher) -> None:
    if backend.device_type == "cuda":
        raise NotNeeded("transformers asks for the autocast state of cuda, which is this device's")
    if not backend.has_autocast:
        raise NotNeeded("this device has no autocast")
    if not is_older("transformers", "5"):
        raise NotNeeded("transformers asks for the autocast state of the queries' device")
    from ...attention._autocast import autocast

    def cast(tensor: Any) -> Any:
        return autocast(tensor) if backend.owns(tensor.device) else tensor

    @patch.around(flash_utils, "_flash_attention_forward")
    def _(
        original: Original, query_states: Any, key_states: Any, value_states: Any, *rest: Any, **options: Any
    ) -> Any:
        return original(cast(query_states), cast(key_states), cast(value_states), *rest, **options)
