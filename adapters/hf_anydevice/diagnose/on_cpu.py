"""HF_ANYDEVICE_ON_CPU: the operators that the user names run on the CPU, with the fixes on or off."""

from __future__ import annotations

import collections
import difflib
import functools
import re
import sys
import threading
from typing import Any

import torch

from .. import _variables
from .._messages import UsageError
from ..backends import Backend
from ..ops import cpu, schemas
from ..ops.kernels import kernel_library, override
from ..patching import Patcher
from ._devices import backend_in_use

VARIABLE = "HF_ANYDEVICE_ON_CPU"
_PREFIX = re.compile(r"^(torch\.ops\.)?aten(::|\.)|^(torch\.)?(nn\.)?(functional\.|f\.|tensor\.)?")
# These operators cannot move, because they carry tensors to the CPU and back.
_CARRIERS = re.compile(r"copy|_copy_from.*|_local_scalar_dense|item|(new_)?empty.*|resize.*|set")
# What these save for the backward pass differs between devices, so both passes move, under a shared name.
_WITH_BACKWARD = {
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "log_sigmoid_forward": "log_sigmoid",
    "_ctc_loss": "ctc_loss",
    "_embedding_bag": "embedding_bag",
}
_FORMULAS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

_patch = Patcher()
_served: str | None = None
_running = threading.local()


def start() -> None:
    """Move the named operators to the CPU. Call this again whenever a device may have appeared."""
    global _served
    backend = backend_in_use()
    device_type = backend.device_type if backend else "cpu"
    if device_type == _served:
        return
    stop()
    try:
        overloads = {name for word in _variables.operators_on_cpu() for name in _overloads_of(word)}
    except UsageError as error:
        # Going on would run the faulty kernel, and pass for a mended run.
        print(f"hf-anydevice: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    _served = device_type
    if backend is not None:
        _register(overloads, backend)


def stop() -> None:
    global _served
    _served = None
    _patch.undo()


def _family_of(name: str) -> str:
    """`add` stands for every overload of `add` and of `add_`."""
    packet = name.partition(".")[0]
    return packet if packet.endswith("__") else packet.removesuffix("_")


def name_for(operator: str) -> str:
    """What the user should name to move this operator. Empty if it cannot move."""
    family = _WITH_BACKWARD.get(operator, _family_of(operator))
    return family if _movable(family) else ""


def _overloads_of(word: str) -> list[str]:
    family = _family_of(_PREFIX.sub("", word, count=1))
    if overloads := _movable(family):
        return overloads
    if family in _families():
        raise UsageError(
            f"{VARIABLE} names {word}, which only holds, views or moves memory, or has no kernel for the "
            "CPU. `hf-anydevice run --verify` prints the names to use."
        )
    nearest = difflib.get_close_matches(family, _families(), n=12, cutoff=0)
    raise UsageError(
        f"{VARIABLE} names no such operator: {word}. The nearest are: "
        f"{', '.join([name for name in nearest if _movable(name)][:4])}."
    )


@functools.cache
def _families() -> dict[str, list[str]]:
    families = collections.defaultdict(list)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten":
            families[_family_of(name).lower()].append(name)
    return dict(families)


def _movable(family: str) -> list[str]:
    def computes_on_cpu(operator: Any) -> bool:
        keys = ("CPU", "CompositeImplicitAutograd", *_FORMULAS)
        is_view = torch.Tag.inplace_view in operator.tags
        return not is_view and any(schemas.has_kernel(operator, key) for key in keys)

    names = [] if _CARRIERS.fullmatch(family) else _families().get(family.lower(), [])
    return [
        name for name in names if not schemas.returns_view(name) and computes_on_cpu(schemas.operator(name))
    ]


def _register(overloads: set[str], backend: Backend) -> None:
    key = torch._C._dispatch_key_for_device(backend.device_type)
    library = kernel_library(torch, _patch)
    for operator in map(schemas.operator, sorted(overloads)):
        kernel = functools.partial(_run, operator, backend)
        override(library, operator, kernel, key)
        # An operator that is made of others has no derivative of its own, so autograd must see its parts.
        if schemas.has_kernel(operator, "CompositeImplicitAutograd"):
            override(library, operator, kernel, f"Autograd{key}")


def _run(operator: Any, backend: Backend, /, *arguments: Any, **options: Any) -> Any:
    formula = next((key for key in _FORMULAS if schemas.has_kernel(operator, key)), None)
    was_running = getattr(_running, "is_on", False)
    if was_running and formula:  # a cast or a clone, on the way to the CPU or back
        return operator._op_dk(getattr(torch._C.DispatchKey, formula), *arguments, **options)
    _running.is_on = True
    try:
        with cpu.noted(_family_of(operator.__name__), f"is named in {VARIABLE}"):
            return cpu.call_on_cpu(operator, backend, arguments, options)
    finally:
        _running.is_on = was_running
