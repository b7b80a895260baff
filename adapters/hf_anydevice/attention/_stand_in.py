"""Modules that answer to flash_attn's names. Whoever asks for them decides who may import them."""

from __future__ import annotations

import functools
from importlib.machinery import ModuleSpec
from types import ModuleType

from .. import attention
from . import _rotary, bert_padding

# The release whose signatures and semantics these are.
VERSION = "2.8.3"


@functools.cache
def flash_attn_modules() -> dict[str, ModuleType]:
    """Each module under its dotted name, parents first. None is put in `sys.modules`."""
    functions = {
        name: getattr(attention, name) for name in attention.__all__ if name.startswith("flash_attn")
    }
    contents: dict[str, dict[str, object]] = {
        "flash_attn": {**functions, "__version__": VERSION, "__path__": []},
        "flash_attn.flash_attn_interface": functions,
        "flash_attn.bert_padding": {name: getattr(bert_padding, name) for name in bert_padding.__all__},
        "flash_attn.layers": {"__path__": []},
        "flash_attn.layers.rotary": dict.fromkeys(
            ("apply_rotary_emb", "apply_rotary_emb_func"), _rotary.apply_rotary_emb
        ),
    }
    modules: dict[str, ModuleType] = {}
    for name, members in contents.items():
        module = modules[name] = ModuleType(name, "Served by hf_anydevice.attention.")
        module.__spec__ = ModuleSpec(name, None, is_package="__path__" in members)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules
