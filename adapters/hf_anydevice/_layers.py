"""The torch modules that are running around a call, and who watches them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator

import torch.utils.checkpoint
from torch.nn import Module, ModuleDict, ModuleList
from torch.nn.modules import module as every_module

_KNOWN_HOOKS = ("transformers.", "hf_anydevice.")


def running_modules() -> tuple[list[Module], int | None]:
    """Those that have been called and not returned, innermost first; and how many are within a checkpoint."""
    modules, checkpointed, frame = [], None, sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code is Module._call_impl.__code__:
            modules.append(frame.f_locals["self"])
        elif checkpointed is None and frame.f_globals is vars(torch.utils.checkpoint):
            checkpointed = len(modules)
    return modules, checkpointed


def layer_count(running: list[Module]) -> int:
    """The most siblings of one class that any of these has."""
    pairs = itertools.pairwise(running)
    return max([1, *(sum(type(part) is type(child) for part in _parts(parent)) for child, parent in pairs)])


def is_watched(module: Module) -> bool:
    """Whether the compiler, or a hook other than transformers' and ours, sees what it takes and gives."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    hooks += [*every_module._global_forward_hooks.values(), *every_module._global_forward_pre_hooks.values()]
    if module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable"):
        return True
    return not all(str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS) for hook in hooks)


def _parts(module: Module) -> Iterator[Module | None]:
    for part in module._modules.values():
        yield from _parts(part) if isinstance(part, ModuleList | ModuleDict) else [part]
