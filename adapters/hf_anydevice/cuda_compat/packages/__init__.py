"""Substitute packages: plain PyTorch under the names of packages that exist only for NVIDIA GPUs.

Each has a module here, whose `CONTENTS` lists what can be imported from each of its dotted names.
"""

from __future__ import annotations

import functools
import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ..._messages import NeedsNvidia

PACKAGES = ("flash_attn", "triton", "xformers", "mamba_ssm", "causal_conv1d", "apex")
_SERVED_BY = {"causal_conv1d": "mamba_ssm"}


@functools.cache
def modules(package: str, with_placeholders: bool = False) -> dict[str, ModuleType]:
    """The modules of a substitute package, by dotted name. None of them is put in `sys.modules`.

    With placeholders any name can be imported, and one that we do not provide raises when it is called.
    """
    contents = importlib.import_module(f"{__name__}.{_SERVED_BY.get(package, package)}").CONTENTS
    made: dict[str, ModuleType] = {}

    def make(name: str) -> ModuleType:
        if name not in made:
            module = made[name] = ModuleType(name, "A substitute package from hf-anydevice.")
            module.__spec__ = ModuleSpec(name, None, is_package=True)
            vars(module).update(contents.get(name, {}), __path__=[])
            if with_placeholders:
                vars(module)["__getattr__"] = functools.partial(_placeholder, name)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(make(parent), child, module)
        return made[name]

    for name in contents:
        if name.partition(".")[0] == package:
            make(name)
    return made


def refuse(what: str) -> NoReturn:
    raise NeedsNvidia(
        f"{what} runs only on NVIDIA GPUs, and hf-anydevice has no substitute for it. "
        "Look for a setting of this model, or a revision, that uses plain PyTorch."
    )


class _Placeholder(type):
    """Its instances are classes, so that code can also annotate with them and derive from them."""

    def __getattr__(cls, name: str) -> type:
        if "_stands_for" not in vars(cls):
            raise AttributeError(name)
        return _placeholder(vars(cls)["_stands_for"], name)

    def __call__(cls, *arguments: Any, **options: Any) -> NoReturn:
        refuse(cls._stands_for)  # type: ignore[arg-type]


@functools.cache
def _placeholder(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Placeholder(name, (), {"_stands_for": f"{owner}.{name}", "__module__": owner})
