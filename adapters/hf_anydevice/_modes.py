"""What the user's code may have switched on around ours: modes, tracers and function transforms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.modules import module as every_module
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_KEY = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_KEY.FAKE, _KEY.PROXY, _KEY.FUNCTIONAL)
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_KNOWN_HOOKS = ("transformers.", "hf_anydevice.")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own calls from the user's modes, transforms and tracers, which could change them."""
    trace = torch._C._get_tracing_state()
    if trace is not None:  # below a dispatch mode, torch refuses any setting
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
            yield
    finally:
        if trace is not None:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def is_traced() -> bool:
    """Whether operators are being recorded or only pretended, so that no branch may depend on a value."""
    if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
        return True
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return True
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def constant_when_compiled(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does, without its second-long import of the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def may_leave_graph() -> bool:
    """Whether the running compiler allows a graph break. `fullgraph=True` and an export do not."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    return translator is not None and not translator.one_graph


@constant_when_compiled
def is_exporting() -> bool:
    """Ask only while compiling. Before torch 2.7, compiling without dynamo is also an export."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    return translator is None or translator.export


@constant_when_compiled
def is_transformed() -> bool:
    """Whether this runs within `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def runs_eagerly() -> bool:
    return not (is_traced() or torch._C._are_functorch_transforms_active())


def is_watched(module: torch.nn.Module) -> bool:
    """Whether the compiler, or a hook other than transformers' and ours, sees its inputs and outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    hooks += [*every_module._global_forward_hooks.values(), *every_module._global_forward_pre_hooks.values()]
    if module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable"):
        return True
    return not all(str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS) for hook in hooks)


def without_autograd(*operators: str) -> None:
    """Tells torch 2.4 that these operators of ours have no derivative on a plug-in's device."""
    for name in operators:
        torch.library.impl(f"hf_anydevice::{name}", "AutogradPrivateUse1")(torch.library.fallthrough_kernel)


def is_ordinary(tensor: object) -> bool:
    """False for a subclass, which may bring its own operators, and for a nested tensor."""
    return isinstance(tensor, Tensor) and type(tensor) in _ORDINARY_TYPES and not tensor.is_nested


def has_values(tensor: Tensor) -> bool:
    """False for a meta or fake tensor, and for one of `vmap`'s."""
    tensor = _unwrapped(tensor)
    return not (
        tensor.is_meta or _functorch.is_functorch_wrapped_tensor(tensor) or hasattr(tensor, "fake_mode")
    )


def on_host(tensor: Tensor) -> Tensor:
    """A copy on the CPU that can be read even within `torch.func.grad`. It waits for the device."""
    with torch._C._DisableFuncTorch():
        return _unwrapped(tensor).cpu()


def as_list(tensor: Tensor) -> list[Any]:
    """Like `on_host`. Within a transform, torch 2.4 would wrap even that copy before it read it."""
    with torch._C._DisableFuncTorch():
        return _unwrapped(tensor).cpu().tolist()


def _unwrapped(tensor: Tensor) -> Tensor:
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor
