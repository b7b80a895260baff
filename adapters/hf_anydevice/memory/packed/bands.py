"""Computes with one band of a packed matrix, by whichever kernels the ladder has chosen.

A matrix is one band, or two where the file holds its halves apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import backends
from ...kernels import ladder
from ...kernels.encoding import Encoding
from ...kernels.trial import Call, Use
from ...ops.slices import rows_within, slices
from .formats import ROWS_IN_WHOLE_WORDS, Format, Parts, Rows

# With more inputs than this it pays to expand the matrix once, for the device's own matmul.
FEW_ROWS = 8
_MOST_CHOICES = 128
# Without a kernel, so many choices of an expert are expanded one by one, to spare a wait for the device.
_MOST_GATHERED = 16


def are_few(choices: int, experts: int) -> bool:
    """Whether so many choices of an expert are best left on the device, unsorted."""
    return choices <= min(FEW_ROWS * experts, _MOST_CHOICES)


class Band(NamedTuple):
    form: Format
    parts: Parts
    # How many values to expand at a time.
    budget: int
    # Bands of one kind share the ladder's choices. One of no kind computes in plain torch.
    kind: str | None = None

    def of_expert(self, expert: int) -> Band:
        return self._replace(parts={role: part[expert] for role, part in self.parts.items()})

    def product(self, inputs: Tensor, bias: Tensor | None, experts: Tensor | None) -> Tensor:
        """`inputs @ matrix.T + bias`. With `experts`, row i meets the matrix and the bias `experts[i]`."""
        if (result := self.by_kernel(inputs, bias, experts)) is not None:
            return result
        result = self.by_matmul(inputs, experts, is_transposed=True)
        if bias is None:
            return result
        return result + (bias if experts is None else bias[experts.to(bias.device)])

    def by_kernel(self, inputs: Tensor, bias: Tensor | None, experts: Tensor | None) -> Tensor | None:
        """The product in one launch, or None if no kernel serves it."""
        count, parts, is_stack = inputs.shape[0], self.parts, experts is not None
        if self.kind is None or not count:
            return None
        # A kernel would read another device's address, where torch raises.
        device = parts["codes"].device
        if inputs.device != device or (bias is not None and bias.device != device):
            return None
        if experts is None:
            if count > FEW_ROWS:
                return None
        elif experts.device != device or not are_few(count, parts["codes"].shape[0]):
            return None
        rung, encoding = self._rung("product", inputs.dtype, count, bias is not None, is_stack)
        if rung.kernels is None:
            return None
        if "order" in parts:
            inputs, parts = torch.empty_like(inputs).index_copy_(1, parts["order"], inputs), _unordered(parts)
        try:
            return rung.kernels.product(inputs.contiguous(), encoding, parts, bias, experts)
        except Exception as error:  # each compiler fails in its own way
            ladder.withdraw(rung, encoding, inputs.dtype, device, error)
            return None

    def by_matmul(self, inputs: Tensor, experts: Tensor | None, is_transposed: bool) -> Tensor:
        """`inputs @ matrix.T` or `inputs @ matrix`, a slice of the matrix at a time."""
        if experts is not None:
            return self._by_expert(inputs, experts, is_transposed)
        if self._step() == self.form.rows:
            values = self.values(slice(0, self.form.rows), inputs.dtype)
            return inputs @ (values.T if is_transposed else values)
        if is_transposed:
            result = inputs.new_empty(inputs.shape[0], self.form.rows)
            for rows, values in self.pieces(inputs.dtype):
                result[:, rows] = inputs @ values.T
            return result
        # A long sum in half precision would lose digits.
        wide = torch.promote_types(inputs.dtype, torch.float32)
        result = inputs.new_zeros(inputs.shape[0], self.form.columns, dtype=wide)
        for rows, values in self.pieces(inputs.dtype):
            result += inputs[:, rows] @ values
        return result.to(inputs.dtype)

    def _by_expert(self, inputs: Tensor, experts: Tensor, is_transposed: bool) -> Tensor:
        """An expert that gets no input is not expanded."""
        if not len(experts):
            return self.of_expert(0).by_matmul(inputs, None, is_transposed)
        if not experts.is_cpu and (len(experts) <= _MOST_GATHERED or _is_recording_graph(experts.device)):
            bands, shares = map(self._gathered, experts.split(1)), inputs.split(1)
        else:
            experts, order = experts.cpu().sort(stable=True)
            if bool((order.diff() < 0).any()):
                there, back = order.to(inputs.device), order.argsort().to(inputs.device)
                return self._by_expert(inputs[there], experts, is_transposed)[back]
            numbers, counts = experts.unique_consecutive(return_counts=True)
            bands, shares = map(self.of_expert, numbers.tolist()), inputs.split(counts.tolist())
        each = zip(bands, shares, strict=True)
        return torch.cat([band.by_matmul(share, None, is_transposed) for band, share in each])

    def _gathered(self, expert: Tensor) -> Band:
        return self._replace(
            parts={role: part.index_select(0, expert)[0] for role, part in self.parts.items()}
        )

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Each slice of rows, and its values."""
        for rows in slices(self.form.rows, self._step()):
            yield rows, self.values(rows, dtype)

    def _step(self) -> int:
        return min(self.form.rows, rows_within(self.budget, self.form.columns, ROWS_IN_WHOLE_WORDS))

    def values(self, rows: slice, dtype: torch.dtype) -> Tensor:
        rung, encoding = self._rung("expand", dtype, self._step())
        if rung.kernels is None:
            return self.form.expand(self.parts, rows).to(dtype)
        return self._expand_by(rung, encoding, rows, dtype)

    def look_up(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """These rows, as an embedding gives them."""
        count = numbers.shape[0]
        if not count:
            return numbers.new_empty(0, self.form.columns, dtype=dtype)
        is_usable = numbers.dtype == torch.int64 and numbers.device == self.parts["codes"].device
        if self.kind is not None and is_usable and count <= FEW_ROWS:
            # One trial of several rows serves every count, since a single row may well be padding.
            rung, encoding = self._rung("look-up", dtype, FEW_ROWS)
            if rung.kernels is not None and not _is_recording_graph(numbers.device):
                # A kernel cannot raise, so this is worth one wait for the device.
                if not all(0 <= number < self.form.rows for number in numbers.tolist()):
                    raise IndexError(f"index out of range: this embedding has {self.form.rows} rows")
                return self._expand_by(rung, encoding, numbers.contiguous(), dtype)
        # Indexing would count a negative number from the end, where an embedding refuses it.
        shares = numbers.masked_fill(numbers < 0, self.form.rows).split(
            max(1, self.budget // self.form.columns)
        )
        return torch.cat([self.form.expand(self.parts, share).to(dtype) for share in shares])

    def _expand_by(self, rung: ladder.Rung, encoding: Encoding, rows: Rows, dtype: torch.dtype) -> Tensor:
        try:
            values = rung.kernels.expand(encoding, _unordered(self.parts), rows, dtype)
        except Exception as error:  # each compiler fails in its own way
            ladder.withdraw(rung, encoding, dtype, self.parts["codes"].device, error)
            return self.form.expand(self.parts, rows).to(dtype)
        return values.index_select(1, self.parts["order"]) if "order" in self.parts else values

    def _rung(
        self, use: Use, dtype: torch.dtype, count: int, has_bias: bool = False, is_stack: bool = False
    ) -> tuple[ladder.Rung, Any]:
        """The rung for such a call, and the encoding to give its kernels."""
        if self.kind is None:
            return ladder.NO_KERNEL.rung, None
        key = self.kind, self.parts["codes"].device, use, dtype, count, has_bias, is_stack
        if (known := ladder.chosen.get(key)) is None:
            if (choice := self.choose(use, dtype, count, has_bias, is_stack)) is None:
                return ladder.NO_KERNEL.rung, None
            known = ladder.chosen[key] = choice.rung, self.form.encoding()
        return known

    def choose(
        self, use: Use, dtype: torch.dtype, count: int, has_bias: bool = False, is_stack: bool = False
    ) -> ladder.Choice | None:
        if (encoding := self.form.encoding()) is None:
            return ladder.NO_KERNEL
        call = Call(use, encoding, _unordered(self.parts), dtype, count, has_bias, is_stack)
        return ladder.choose(call, _Plain(self.form, self.budget))


class _Plain(NamedTuple):
    """The lowest rung, with which a trial compares the others."""

    form: Format
    budget: int

    def product(
        self, inputs: Tensor, _: Encoding, parts: Parts, bias: Tensor | None, experts: Tensor | None
    ) -> Tensor:
        return Band(self.form, parts, self.budget).product(inputs, bias, experts)

    def expand(self, _: Encoding, parts: Parts, rows: Rows, dtype: torch.dtype) -> Tensor:
        return self.form.expand(parts, rows).to(dtype)


def _is_recording_graph(device: torch.device) -> bool:
    """Then nothing may wait for the device."""
    backend = backends.for_device(device)
    return backend is not None and backend.is_recording_graph()


def _unordered(parts: Parts) -> Parts:
    """No kernel rearranges the columns, as this part of a GGUF matrix asks."""
    return {role: part for role, part in parts.items() if role != "order"}
