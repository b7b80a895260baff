"""Writes a script that shows a fault with torch alone. It is made of the verifier's own functions."""

from __future__ import annotations

import inspect
import itertools
import math
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import backends
from ...backends._slot import RUNTIMES
from . import _host
from ._check import Check, outputs_of
from ._tolerance import allowed_error, distance, is_inexact

_START = '''"""{operator} is wrong on {device}, with torch {version} on {system}. Exits with 1 if it still is.

{about_data}
"""

from __future__ import annotations

import math
import os

os.environ["HF_ANYDEVICE"] = "0"  # so that hf-anydevice, if it is installed, changes nothing
os.environ.pop("HF_ANYDEVICE_ON_CPU", None)

import torch
{imports}
DEVICE = {device!r}
OPERATOR = torch.ops.{operator}
WRITTEN = {written!r}


def arguments(device):
    {prepare}
    return {{
{arguments}
    }}
'''
_MADE_UP = (
    "Its inputs are made up. If it finds nothing, the fault depends on their values or on what ran before:\n"
    "`hf-anydevice run --keep-data` saves the real ones."
)
_RUN = """given = arguments(DEVICE)
actual = outputs_of(OPERATOR(**given), given, WRITTEN)
actual = [part.cpu() if isinstance(part, torch.Tensor) else part for part in actual]
inputs = arguments("cpu")
"""
_JUDGE_DRAWS = """complaint = {law}(actual, inputs)
print(complaint or "The draws follow their distribution.")
raise SystemExit(bool(complaint))
"""
_COMPARE = """precise = {precise}
befores = outputs_of(None, arguments("cpu"), WRITTEN)
expected = outputs_of({compute}, precise, WRITTEN)
pairs = zip({essence}(actual, inputs), {essence}(expected, inputs), befores + [None] * len(actual) * 3)
raise SystemExit(any([differs(*pair, {tolerance}) for pair in pairs]))
"""


def made_up(shape: Any, dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
    values = torch.rand(shape, dtype=torch.float64) * (high - low) + low
    return (values if dtype.is_floating_point or dtype.is_complex else values.floor()).to(dtype)


def laid_out(values: torch.Tensor, strides: Any, offset: int, device: str) -> torch.Tensor:
    span = 1 + sum(max(0, length - 1) * stride for length, stride in zip(values.shape, strides, strict=True))
    flat = values.new_zeros(span)
    flat[torch.arange(span).as_strided(values.shape, strides)] = values
    memory = torch.empty(offset + span, dtype=values.dtype, device=device)
    memory[offset:].copy_(flat)
    return memory.as_strided(values.shape, strides, offset)


def differs(actual: Any, expected: Any, before: Any, tolerance: Any) -> bool:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return False
    is_inexact = actual.is_floating_point() or actual.is_complex()
    is_wrong = actual.shape != expected.shape or actual.is_floating_point() != expected.is_floating_point()
    if not is_wrong:
        before = before if before is not None and before.shape == expected.shape else None
        allowed = allowed_error(expected, before, actual.dtype, tolerance) if is_inexact else 0
        is_wrong = bool((distance(actual, expected) > allowed).any())
    print(f"Wrong:\n{actual}\nThe CPU has:\n{expected}" if is_wrong else "This output is right.")
    return is_wrong


def write(check: Check, folder: Path, keep_data: bool) -> Path:
    """Write the script under a new name, so that no file is overwritten."""
    for number in itertools.count(1):
        script = folder / f"wrong_{check.name.strip('_')}{f'_{number}' * (number > 1)}.py"
        data = script.with_suffix(".pt")
        if data.exists():
            continue
        text, tensors = _text(check, keep_data)
        try:
            with script.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            continue
        if keep_data:
            with data.open("xb") as binary:
                torch.save(tensors, binary)
        break
    return script


def _text(check: Check, keep_data: bool) -> tuple[str, list[Tensor]]:
    kept: list[Tensor] = []

    def literal(value: Any, copy: Any) -> str:
        if isinstance(value, Tensor):
            if keep_data:
                kept.append(copy.clone())  # without the memory around a view
                values = f"data[{len(kept) - 1}]"
            else:
                values = f"made_up({list(value.shape)}, {value.dtype}, {', '.join(map(repr, _range(copy)))})"
            layout = f"{list(value.stride())}, {value.storage_offset()}"
            return f"laid_out({values}, {layout}, {literal(value.device, None)})"
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(literal, value, copy))}]"
        if isinstance(value, torch.device):
            return '"cpu"' if value.type == "cpu" else "device"
        if isinstance(value, (float, complex)) and not math.isfinite(abs(value)):
            return f"{type(value).__name__}({str(value)!r})"
        return "None" if isinstance(value, torch.Generator) else repr(value)

    known = {device_type: module for module, device_type in RUNTIMES.items()}
    runtime = getattr(backends.for_device(check.device), "runtime", known.get(check.device.type))
    start = _START.format(
        operator=check.operator,
        device=str(check.device),
        version=torch.__version__,
        system=f"{platform.system()} {platform.machine()}",
        about_data="Its inputs are the real ones, in the .pt file beside it." if keep_data else _MADE_UP,
        imports=f"import {runtime}\n" if runtime else "",
        written=check.written,
        prepare='data = torch.load(__file__[:-2] + "pt", weights_only=True)'
        if keep_data
        else "torch.default_generator.manual_seed(0)",
        arguments="\n".join(
            f"        {name!r}: {literal(value, check.inputs[name])}," for name, value in check.given.items()
        ),
    )
    judge, helpers = _judge(check)
    helpers = [*([] if keep_data else [made_up]), laid_out, outputs_of, *helpers]
    return "\n\n".join([start, *_sources(helpers), _RUN + judge]), kept


def _judge(check: Check) -> tuple[str, list[Callable[..., Any]]]:
    if check.law is not None:
        return _JUDGE_DRAWS.format(law=check.law.__name__), [check.law]
    tolerance = check.tolerance or (1e-2, 1e-2, 1, 1e-6)
    text = _COMPARE.format(
        precise=f"widened(inputs, {check.precise})" if check.precise else 'arguments("cpu")',
        compute=f"{check.reference.compute.__name__}(precise)" if check.reference else "OPERATOR(**precise)",
        essence=check.essence.__name__,
        tolerance=f"({', '.join(f'{figure:.2g}' for figure in tolerance)})".replace("inf", "math.inf"),
    )
    references = [check.reference.compute] if check.reference else []
    return text, [_host.widened, *references, check.essence, differs, allowed_error, distance]


def _range(values: Tensor) -> tuple[float, float]:
    """Reveal only the sign and the order of magnitude. Integers stay in range, since they may be indices."""
    if values.dtype == torch.bool or not values.numel():
        return 0, 2
    if is_inexact(values.dtype):
        sizes = values.to(torch.complex64).abs().nan_to_num(0, 0, 0).clamp(max=1e4)
        size = 10.0 ** round(math.log10(2 * float(sizes.mean()) or 1))
        return (-size if values.is_complex() or (values.float() < 0).any() else size / 100), size
    low, high = int(values.long().min()), int(values.long().max())
    return int(low > 0), (1 << (high.bit_length() - 1)) + 1 if high > 0 else 1


def _sources(functions: list[Callable[..., Any]]) -> list[str]:
    """The source of these functions, and of the functions of this package that they call."""
    functions = list(dict.fromkeys(functions))
    for function in functions:  # the list grows as it is read
        for name in re.findall(r"(?<![\w.])(\w+)\(", inspect.getsource(function)):
            called = function.__globals__.get(name)
            if inspect.isfunction(called) and called not in functions:
                functions.append(called)
    return [inspect.getsource(function) for function in functions]
