"""Makes transformers accept flash attention, and hands it our functions when it asks for flash_attn's."""

from __future__ import annotations

import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
from packaging.version import Version

from ... import attention
from ..._messages import warn_once
from ...attention import bert_padding
from ...backends import Backend
from ...cuda_compat.packages.flash_attn import VERSION
from ...cuda_compat.remote import imports
from ...patching import Original, Patcher
from . import _flash_names as names
from ._flash_names import FLASH, PAGED, lacks_flash_attn


def serve_flash_attention(modeling_utils: Any, patch: Patcher, backend: Backend | None) -> None:
    flash_utils = importlib.import_module("transformers.modeling_flash_attention_utils")
    if hasattr(flash_utils, "_lazy_imports"):
        _serve_loader(flash_utils, patch)
        _accept_name(modeling_utils, flash_utils, patch, backend)
        _suit_gpt2(modeling_utils, patch)
    else:
        _serve_attention_classes(modeling_utils, flash_utils, patch)


def _serve_loader(flash_utils: Any, patch: Patcher) -> None:
    functions: list[Any] = [attention.flash_attn_func, attention.flash_attn_varlen_func]
    if hasattr(flash_utils, "_flash_with_kvcache_fn"):
        functions.append(attention.flash_attn_with_kvcache)

    @patch.around(flash_utils, "_lazy_imports")
    def _(original: Original, implementation: Any, *arguments: Any, **options: Any) -> Any:
        if implementation in (FLASH, PAGED + FLASH, None) and lacks_flash_attn():
            return (*functions, bert_padding.pad_input, bert_padding.unpad_input)
        return original(implementation, *arguments, **options)

    def unload() -> None:
        if flash_utils._flash_fn is attention.flash_attn_func:
            flash_utils._flash_fn = flash_utils._process_flash_kwargs_fn = None
            if hasattr(flash_utils, "_loaded_implementation"):
                flash_utils._loaded_implementation = None

    patch.on_undo(unload)


def _accept_name(modeling_utils: Any, flash_utils: Any, patch: Patcher, backend: Backend | None) -> None:
    # A model asks once for each of its parts, and each failure may have waited for the network.
    failed: set[tuple[str, bool]] = set()
    upstream_kernel = functools.partial(names.upstream_kernel, flash_utils=flash_utils, backend=backend)

    def choose(original: Original, model: Any, name: Any, *rest: Any, **options: Any) -> str:
        if not (names.is_flash(name) and names.can_serve(model)):
            return original(model, name, *rest, **options)
        plain = name.removeprefix(PAGED)
        if plain == FLASH and not lacks_flash_attn():
            return original(model, name, *rest, **options)
        trusts_all = bool(options.get("allow_all_kernels"))
        if original.__name__.startswith("get"):  # it loads nothing, and knows a Hub kernel that has loaded
            is_loaded = names.is_hub_kernel(plain) and name in modeling_utils.ALL_ATTENTION_FUNCTIONS
            if is_loaded or names.is_installed(plain):
                return original(model, name, *rest, **options)
        elif (kernel := upstream_kernel(model, plain)) and (kernel, trusts_all) not in failed:
            try:
                return original(model, name, *rest, **options)
            except Exception as error:  # offline, no `kernels`, or no build for this device and torch
                failed.add((kernel, trusts_all))
                cause = error.__context__ or error  # upstream may raise that flash_attn is missing instead
                runner = "our kernels" if lacks_flash_attn() else "flash_attn 2"
                warn_once(f"{kernel} did not load ({cause!r:.300}), so flash attention runs on {runner}.")
        # In some releases the prefix chooses another function, which reads a paged cache.
        is_paged = name != plain and PAGED + FLASH in modeling_utils.ALL_ATTENTION_FUNCTIONS
        served = PAGED * is_paged + FLASH
        names.rename_in_parts(model.config, name, served)
        if lacks_flash_attn():
            return _prepare(model, served, flash_utils, patch)
        return original(model, served, *rest, **options)

    for method in ("get_correct_attn_implementation", "_check_and_adjust_attn_implementation"):
        patch.around(modeling_utils.PreTrainedModel, method)(choose)


def _prepare(model: Any, name: str, flash_utils: Any, patch: Patcher) -> str:
    if substitute := _substitute(type(model), model.config):
        return substitute
    _invite_modules(type(model), patch)
    forced = {} if hasattr(flash_utils, "_loaded_implementation") else {"force_import": True}
    flash_utils.lazy_import_flash_attention(FLASH, **forced)
    return name


def _substitute(cls: type, config: Any) -> str | None:
    """Another implementation, for the models whose flash path we cannot make right."""
    if hasattr(sys.modules.get(cls.__module__), "ModernBertUnpaddedRotaryEmbedding"):
        substitute, cause = "sdpa", "is built on flash_attn's Triton classes"
    elif config.model_type == "gpt_neo" and "local" in config.attention_layers:
        substitute, cause = "eager", "forgets the window of its local layers"
    else:
        return None
    warn_once(f"the flash attention of {config.model_type} {cause}, so it runs with {substitute} attention.")
    return substitute


def _suit_gpt2(modeling_utils: Any, patch: Patcher) -> None:
    functions = modeling_utils.AttentionInterface._global_mapping
    in_float32 = torch.nn.Linear.__new__(torch.nn.Linear)
    vars(in_float32)["weight"] = SimpleNamespace(dtype=torch.float32)

    @patch.around(modeling_utils, "flash_attention_forward", [functions])
    def _(original: Original, layer: Any, query: Any, *rest: Any, **options: Any) -> Any:
        if type(layer).__name__ == "GPT2Attention" and options.get("is_causal") is False:
            # Some releases say so whenever there is a mask, though flash attention's holds only padding.
            options["is_causal"] = not layer.is_cross_attention and getattr(layer.config, "is_causal", True)
        # For float32, transformers looks for a half dtype in the layer's first `Linear`. GPT-2 has none.
        if query.dtype == torch.float32 and not any(isinstance(p, torch.nn.Linear) for p in layer.modules()):
            layer = SimpleNamespace(**vars(layer), modules=lambda: [in_float32])
        return original(layer, query, *rest, **options)


def _serve_attention_classes(modeling_utils: Any, flash_utils: Any, patch: Patcher) -> None:
    """Before the attention interface, flash_attn was imported once, and each model had a class for it."""

    @patch.around(modeling_utils.PreTrainedModel, "_autoset_attn_implementation")
    def _(original: Original, cls: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        if names.is_flash(config._attn_implementation):
            config._attn_implementation = FLASH
        return original(cls, config, *arguments, **options)

    @patch.around(modeling_utils.PreTrainedModel, "_check_and_enable_flash_attn_2")
    def _(original: Original, cls: Any, config: Any, *arguments: Any, **options: Any) -> Any:
        if not (cls._supports_flash_attn_2 and lacks_flash_attn()):
            return original(cls, config, *arguments, **options)
        if not options.get("hard_check_only"):
            config._attn_implementation = _substitute(cls, config) or FLASH
        return config

    # Not in the check above: a config that has been through it once is never checked again.
    @patch.around(modeling_utils.PreTrainedModel, "__init__")
    def _(original: Original, model: Any, *arguments: Any, **options: Any) -> None:
        original(model, *arguments, **options)
        if model.config._attn_implementation != FLASH or not lacks_flash_attn():
            return
        if not hasattr(flash_utils, "flash_attn_func"):
            imports.invite(flash_utils, patch)
            patch.set(flash_utils, "unpad_input", lambda *tensors: bert_padding.unpad_input(*tensors)[:4])
            patch.around(flash_utils, "_upad_input")(_check_mask_length)
            for name in ("flash_attn_func", "flash_attn_varlen_func"):
                patch.set(flash_utils, name, _with_eager_window(getattr(attention, name)))
        _invite_modules(type(model), patch)


def _check_mask_length(unpad: Original, query: Any, key: Any, value: Any, mask: Any, *rest: Any) -> Any:
    """Whisper and Gemma 2 cut the mask short in these releases, which would pick the wrong keys."""
    if mask.shape[-1] != key.shape[1]:
        raise ValueError(
            f"flash attention got a padding mask for {mask.shape[-1]} of its {key.shape[1]} keys. "
            'Upgrade transformers, or load it with attn_implementation="sdpa".'
        )
    return unpad(query, key, value, mask, *rest)


def _with_eager_window(function: Original) -> Original:
    """These releases ask for a window that is one token wider than the same model's under eager."""

    def attend(*arguments: Any, window_size: tuple[int, int] = (0, 0), **options: Any) -> Any:
        return function(*arguments, window_size=(window_size[0] - 1, window_size[1] - 1), **options)

    return attend


def _invite_modules(cls: type, patch: Patcher) -> None:
    """The model's own modules, and the library's that it may be built from."""
    packages = {base.__module__.rpartition(".")[0] for base in cls.__mro__}
    remote = tuple(f"{package}." for package in packages if package.startswith("transformers_modules"))
    for name, module in list(sys.modules.items()):
        is_model = name.startswith("transformers.models.") and ".modeling_" in name
        if name.startswith(remote) or (is_model and any("is_flash_attn" in key for key in vars(module))):
            imports.invite(module, patch)
            # Gemma 2 leaves its softcap out unless this says yes.
            if vars(module).get("is_flash_attn_greater_or_equal", _is_at_least) is not _is_at_least:
                patch.set(module, "is_flash_attn_greater_or_equal", _is_at_least)


def _is_at_least(library_version: str) -> bool:
    return Version(VERSION) >= Version(library_version)
