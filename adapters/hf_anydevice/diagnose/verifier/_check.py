"""Checks one call: its inputs are copied before it runs, and the CPU then repeats it on the copies."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...ops import schemas
from ...ops.schemas import tensors_in
from .._devices import synchronize
from . import _answers, _draws, _host, _references
from ._comparison import Comparison
from ._tolerance import Tolerance, Tolerances, is_elementwise, is_inexact

# Each entry of their lists is worked on by itself.
_BY_ENTRY = re.compile(r"_foreach_.*|_fused_(adam|sgd|adagrad).*")
# A shake moves each input by this many rounding errors. The first two cross a kink or a step in a function.
_SHAKES = ((1, 1), (-1, -1), (-1, 1), (-1, 1), (-1, 1))
TOO_LARGE = "are too large to repeat"


class Unchecked(Exception):
    """A call cannot be checked. The text completes the words "calls that" in the report."""


class Inconclusive(Unchecked):
    """A later call of the same signature may have better values."""


def outputs_of(result: Any, given: dict[str, Any], written: list[str]) -> list[Any]:
    """What the call wrote to without returning it, then what it returned."""
    returned = [] if result is None else list(result) if isinstance(result, (list, tuple)) else [result]
    changed = [given[name] if isinstance(given[name], list) else [given[name]] for name in written]
    unreturned = [part for parts in changed for part in parts if not any(part is each for each in returned)]
    numbers = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    return [
        torch.tensor(part, dtype=numbers[type(part)], device="cpu") if type(part) in numbers else part
        for part in unreturned + returned
    ]


class Check:
    def __init__(self, operator: Any, given: dict[str, Any], device: torch.device) -> None:
        self.operator, self.device = operator, device
        self.name: str = operator.overloadpacket.__name__
        self.written = schemas.written(operator, given)
        self.law = None
        if _draws.is_random(operator, given):
            if (law := _draws.law_for(self.name, given)) is None:
                raise Unchecked("draw random numbers from a distribution that the verifier does not know")
            self.law = law
        elif _answers.NOT_COMPARABLE.fullmatch(self.name):
            raise Unchecked("have several right answers")
        self.reference = _references.reference_for(self.name, given)
        self.essence = _answers.essence_for(self.name, given)
        # The entries of its lists that are checked, if there is no room for all.
        self.entries = _entries_that_fit(given) if _BY_ENTRY.fullmatch(self.name) else None
        self.given = {name: self._narrowed(value) for name, value in given.items()}
        self._size = _host.bytes_to_repeat(tensors_in(self.given))
        if not _host.fits(self._size):
            raise Unchecked(TOO_LARGE)
        self.inputs = _host.copied(self.given)
        # None if the CPU takes the call only as it is.
        self.precise: torch.dtype | None = None
        # Of the output that is wrong.
        self.tolerance: Tolerance | None = None

    def error_in(self, result: Any) -> str:
        """What is wrong with the result, in words, if anything is."""
        outputs = outputs_of(self._narrowed(result), self.given, self.written)
        if not _host.fits(self._size + _host.bytes_to_repeat(tensors_in(outputs))):
            raise Unchecked(TOO_LARGE)
        if self.given.get("non_blocking"):
            synchronize(self.device)
        actual = tree_map_only(Tensor, _host.read, outputs)
        if self.law is not None:
            return self.law(actual, self.inputs)
        expected = self._precise_outputs(actual)
        originals = {
            id(new): old for new, old in zip(*map(tensors_in, (self.given, self.inputs)), strict=True)
        }
        befores = (
            [originals.get(id(output)) for output in outputs] if self.essence is _answers.as_given else []
        )
        error = self._compare(self.essence(actual, self.inputs), expected, befores) or self._harm_to_source()
        if error and any(tensor.isnan().any() for tensor in self._read_inputs()):
            raise Inconclusive("were given NaN")  # which devices pass on in different ways
        return error

    def proved_little(self) -> bool:
        """Most kernels, right or wrong, turn zeros into zeros and NaN into NaN."""
        tensors = [tensor for tensor in self._read_inputs() if tensor.numel() > 1]
        return any(tensor.isnan().all() or not tensor.any() for tensor in tensors)

    def _read_inputs(self) -> list[Tensor]:
        """A tensor that is only written may hold anything."""
        read = tensors_in([value for name, value in self.inputs.items() if name not in self.written])
        return [tensor for tensor in read if is_inexact(tensor.dtype) and tensor.element_size() > 1]

    def _narrowed(self, value: Any) -> Any:
        if self.entries is None or not isinstance(value, (list, tuple)) or not value:
            return value
        return [value[entry] for entry in self.entries]

    def _on_cpu(self, given: dict[str, Any]) -> list[Any]:
        result = self.reference.compute(given) if self.reference else self.operator(**given)
        return self.essence(outputs_of(result, given, self.written), self.inputs)

    def _on_cpu_as_it_is(self) -> list[Any]:
        fresh = {name: tree_map_only(Tensor, Tensor.clone, self.inputs[name]) for name in self.written}
        return self._on_cpu(self.inputs | fresh)

    def _precise_outputs(self, actual: list[Any]) -> list[Any]:
        sizes = [part.element_size() for part in tensors_in((self.inputs, actual)) if is_inexact(part.dtype)]
        self.precise = torch.float32 if max(sizes, default=0) <= 2 else torch.float64
        try:
            return self._on_cpu(_host.widened(self.inputs, self.precise))
        except RuntimeError:
            self.precise = None
        try:
            return self._on_cpu_as_it_is()
        except RuntimeError as error:
            raise Unchecked("the CPU cannot run") from error

    def _compare(self, actual: list[Any], expected: list[Any], befores: list[Any]) -> str:
        tolerances = Tolerances(self.operator, self.inputs, self.device)
        suspects = {}
        for place, (result, wanted) in enumerate(zip(actual, expected, strict=False)):
            if isinstance(result, Tensor) and isinstance(wanted, Tensor):
                before = befores[place] if place < len(befores) else None
                if (comparison := Comparison(result, wanted, before, tolerances.of(result))).error():
                    suspects[place] = comparison
        if suspects:
            self._hear_second_opinions(suspects, tolerances.eps / 2)
        for place, comparison in suspects.items():
            if error := comparison.error():
                self.tolerance = comparison.tolerance
                is_one_of_many = len(expected) > 1 and self.essence is _answers.as_given
                return f"in output {place + 1} of {len(expected)}, {error}" if is_one_of_many else error
        return ""

    def _hear_second_opinions(self, suspects: dict[int, Comparison], rounding: float) -> None:
        """Allow for the error that any right kernel of this precision would make on these inputs."""
        is_separate = is_elementwise(self.operator)
        with contextlib.suppress(RuntimeError):  # the CPU may lack this precision
            plain = self._on_cpu_as_it_is()
            for place, comparison in suspects.items():
                comparison.allow_for_plain(plain[place], is_separate)
        inexact = {place: each for place, each in suspects.items() if each.tolerance is not None}
        if not all(tensor.isfinite().all() for tensor in tensors_in(self.inputs)):
            for comparison in inexact.values():
                comparison.allow_anything_for_nan()
        if self.precise is not None and any(comparison.error() for comparison in inexact.values()):
            with contextlib.suppress(RuntimeError):  # a shaken input may be one that the operator refuses
                for outputs in self._shaken(rounding):
                    for place, comparison in inexact.items():
                        comparison.allow_for_shake(outputs[place], is_separate)

    def _shaken(self, rounding: float) -> Iterator[list[Any]]:
        """The precise outputs, had each input been rounded differently."""
        assert self.precise is not None
        generator = torch.Generator().manual_seed(0)
        for low, high in _SHAKES:
            given = _host.widened(self.inputs, self.precise)
            for tensor in tensors_in(given):
                if is_inexact(tensor.dtype):
                    noise = torch.empty(tensor.shape, dtype=self.precise)
                    tensor.mul_(noise.uniform_(1 + low * rounding, 1 + high * rounding, generator=generator))
            yield self._on_cpu(given)

    def _harm_to_source(self) -> str:
        """Say if a copy changed its source. One within the device is exempt, since its ends may overlap."""
        is_download = self.name == "copy_" and self.given["self"].is_cpu
        if not (is_download or self.name == "_to_copy"):
            return ""
        name = "src" if is_download else "self"
        error = Comparison(_host.read(self.given[name]), self.inputs[name], None, None).error()
        return error and f"it changed its source, where {error}"


def _entries_that_fit(given: dict[str, Any]) -> list[int] | None:
    """An optimizer's call holds the whole model. If that is too large, check one entry of each shape."""
    if _host.fits(2 * _host.bytes_to_repeat(tensors_in(given))):
        return None
    lists = [value for value in given.values() if isinstance(value, list) and value]
    room, chosen = _host.room(), {}
    for entry, parts in enumerate(zip(*lists, strict=True)):
        layout = tuple((part.shape, part.stride(), part.dtype) for part in tensors_in(parts))
        if layout not in chosen and (size := 2 * _host.bytes_to_repeat(tensors_in(parts))) <= room:
            chosen[layout], room = entry, room - size
    if not chosen:
        raise Unchecked(TOO_LARGE)
    return list(chosen.values())
