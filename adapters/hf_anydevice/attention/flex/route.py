"""The wrappers round `flex_attention` and `create_block_mask`, and the choice of who runs each call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.attention import flex_attention as flex

from ... import backends
from ..._messages import warn_once
from ..._modes import constant_when_compiled, is_ordinary, may_leave_graph, unobserved
from ...backends import probes
from ...ops.autocast import autocast_is_on
from ...patching import Original
from ..routing import reasons, room
from .block_mask import block_mask_in_pieces, named_device
from .pieces import attend

# Metal's kernel takes this many queries at once, and they must lie in one block of the mask.
_METAL_ROWS = 32


def flex_attention(stock: Original, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    # Asked here: after a graph break, the functions below would run uncompiled and be told otherwise.
    compiler = _compiler() if torch.compiler.is_dynamo_compiling() else None
    if not _is_ours(query, key, value, options, compiler):
        return stock(query, key, value, **options)
    # The compiler would unroll the pieces, if it can make kernels for this device at all.
    if compiler is not None and not may_leave_graph():
        return _run(query, key, value, options)
    return _call_uncompiled(_run, query, key, value, options)


def create_block_mask(stock: Original, mask_mod: Any, *sizes: Any, **options: Any) -> Any:
    is_compiled = torch.compiler.is_dynamo_compiling()
    needs_inductor = (
        _compiler() == "inductor" and may_leave_graph() if is_compiled else options.get("_compile")
    )
    if needs_inductor and _lacks_inductor(options["device"]):
        return _call_uncompiled(
            block_mask_in_pieces, stock, mask_mod, *sizes, **options | {"_compile": False}
        )
    return stock(mask_mod, *sizes, **options)


def _is_ours(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], compiler: str | None
) -> bool:
    if not all(map(is_ordinary, (query, key, value))) or reasons.get("flex-attention") != query.device.type:
        return False
    needs_grad = query.requires_grad or key.requires_grad or value.requires_grad
    if _is_refused(query.device, needs_grad):
        return True
    if _wanted(options)[1] and _has_partial_kernel(query.device):
        return True
    if compiler is None:
        return query.ndim == key.ndim == 4 and room.flex_overflows(query, key)
    is_too_much = _has_partial_kernel(query.device) and _is_more_than_plain(query, key, options)
    return compiler == "inductor" and (is_too_much or _lacks_inductor(query.device))


def _wanted(options: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the caller wants each query's log-sum-exp, and its largest score."""
    request = options.get("return_aux")
    return (options["return_lse"], False) if request is None else (request.lse, request.max_scores)


def _is_more_than_plain(query: Tensor, key: Tensor, options: dict[str, Any]) -> bool:
    mask = options["block_mask"]
    has_odd_blocks = mask is not None and mask.BLOCK_SIZE[0] % _METAL_ROWS != 0
    return any(_wanted(options)) or has_odd_blocks or query.shape[0] != key.shape[0]


@constant_when_compiled
def _has_partial_kernel(device: torch.device) -> bool:
    backend = backends.for_device(device)
    return backend is not None and backend.has_partial_flex_attention


@constant_when_compiled
def _is_refused(device: torch.device, needs_grad: bool) -> bool:
    """torch's own check is asked, so a release or a plug-in that adds the device keeps its calls."""
    if device.type != "cuda" and autocast_is_on(device):  # it has a rule for CUDA's and the CPU's alone
        return True
    with unobserved():
        sample = torch.empty(0, dtype=torch.float32, device=device, requires_grad=needs_grad)
    try:
        flex._validate_device(sample, sample, sample)
    except (NotImplementedError, ValueError):
        return True
    return False


@constant_when_compiled
def _compiler() -> str:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls.current_tx.output.compiler_fn, "_compiler_name", "")


@constant_when_compiled
def _lacks_inductor(device: Any) -> bool:
    place = named_device(device)
    return reasons.get("flex-attention") == place.type and not probes.compiles(place)


@constant_when_compiled
def _tell() -> None:
    warn_once("torch cannot run some calls of flex attention on this device, so they run unfused, in pieces.")


def _run(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
    request = options.get("return_aux")
    if options["return_lse"] and request is not None:
        raise ValueError("flex_attention takes return_lse or return_aux, and not both")
    rules = options["score_mod"], options["block_mask"]
    out, lse, largest = attend(query, key, value, *rules, options["scale"], options["enable_gqa"])
    _tell()
    if request is not None:
        return out, flex.AuxOutput(lse if request.lse else None, largest if request.max_scores else None)
    return (out, lse) if options["return_lse"] else out


# Unlike `torch.compiler.disable` it imports the compiler only when it is called.
@_disable_dynamo
def _call_uncompiled(function: Original, /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)
