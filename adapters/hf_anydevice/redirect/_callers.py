"""Tells the script from the libraries, and lets a module show each a different face."""

from __future__ import annotations

from collections.abc import Mapping
from sys import _getframe
from types import ModuleType
from typing import Any

from ..patching import Patcher

# These serve many devices by themselves. Any other package may be CUDA-only, so it counts as the script.
libraries = {
    *("torch", "functorch", "torchao", "torchaudio", "torchcodec", "torchvision"),
    *("accelerate", "datasets", "diffusers", "huggingface_hub", "kernels", "peft", "safetensors"),
    *("transformers", "trl", "bitsandbytes", "deepspeed", "triton", "hf_anydevice"),
}


class _Verdicts(dict[Any, bool]):
    def __missing__(self, module: object) -> bool:
        self[module] = verdict = str(module).partition(".")[0] not in libraries
        return verdict


# By a module's `__name__`. Hot paths index it themselves, because a call would double their cost.
is_script = _Verdicts()


def add_library(package: str) -> None:
    libraries.add(package)
    is_script.clear()


def show(module: ModuleType, stand_ins: Mapping[str, object], patch: Patcher) -> None:
    """The script finds these under the module's names. The module itself and the libraries keep their own.

    The choice is made when the name is looked up, so `from torch.cuda import x` and callbacks work too.
    """
    own_class = type(module)
    faces = {name: _two_faced(vars(module), name, value) for name, value in stand_ins.items()}
    module.__class__ = type(own_class.__name__, (own_class,), faces)
    patch.on_undo(lambda: setattr(module, "__class__", own_class))


def _two_faced(namespace: dict[str, Any], name: str, stand_in: object) -> property:
    own = namespace.get(name, stand_in)
    shown = stand_in
    is_computed = isinstance(stand_in, property)

    def read(module: ModuleType) -> object:
        if is_script[_getframe(1).f_globals.get("__name__")]:
            return shown.__get__(module) if is_computed and shown is stand_in else shown  # type: ignore[attr-defined]
        if name not in namespace:
            raise AttributeError(name)
        return namespace[name]

    def write(module: ModuleType, value: object) -> None:
        # `torch.cuda.is_available = lambda: False` must hold, and so must putting the old value back.
        nonlocal shown
        namespace[name] = own if value is stand_in else value
        if is_script[_getframe(1).f_globals.get("__name__")]:
            shown = stand_in if value is own else value

    return property(read, write)
