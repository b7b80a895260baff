"""Matrix products. The last two operands are the factors, and the product is added to one before them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nan
from torch.nn import functional

from ...ops.layouts import on_contiguous
from ...ops.slices import rows_within, slices
from .. import limits
from ..row import Erratum, Known, Mend
from ._common import ROCM, TORCH, given, numbers, soil
from ._factors import FAULTY_TERMS, is_long_sum, sides, summed_in_pieces

_FLAT, _BATCHED = "mm addmm", "bmm baddbmm"
_WIDEST, _MOST_ROWS_IF_WIDE = 2**15, 2**10
_MOST_ROWS_IN_A_GRID = 2**19
_TILE = 64
_OLD_APPLE_CHIPS = ("M1", "M2")
_RDNA4 = ("gfx1200", "gfx1201")


def _sums_long(*operands: Tensor, **_: Any) -> bool:
    return is_long_sum(*sides(*operands)) and operands[-1].is_floating_point()


def _sums_long_in_a_layer(inputs: Tensor, weight: Tensor, *_: Any) -> bool:
    return weight.dim() == 2 and is_long_sum(inputs.shape[:-1].numel(), weight.shape[1], weight.shape[0])


def _sums_long_in_backward(inputs: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> bool:
    if weight.dim() != 2:
        return False
    tokens, (words, width) = inputs.shape[:-1].numel(), weight.shape
    return (wanted[0] and is_long_sum(tokens, words, width)) or (
        wanted[1] and is_long_sum(words, tokens, width)
    )


def layer_by_products(_: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Leaves the call to `mm`, and so to its errata."""
    rows, shape = inputs.reshape(-1, inputs.shape[-1]), (*inputs.shape[:-1], len(weight))
    if bias is not None and bias.dim() == 1:
        return torch.addmm(bias, rows, weight.T).view(shape)
    product = (rows @ weight.T).view(shape)
    return product if bias is None else product.add_(bias)


def _backward_by_products(_: Any, inputs: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    rows, grads = inputs.reshape(-1, inputs.shape[-1]), grad.reshape(-1, grad.shape[-1])
    return (
        (grads @ weight).view(inputs.shape) if wanted[0] else None,
        grads.T @ rows if wanted[1] else None,
        grads.sum(0) if wanted[2] else None,
    )


def _probe_long_sum(terms: int, *batch: int) -> Callable[[torch.device], Tensor]:
    def probe(device: torch.device) -> Tensor:
        soil(device, 17 * 36_000)
        return numbers(device, *batch, terms, 16).mT @ numbers(device, *batch, terms, 17)

    return probe


def _in_row_pieces(step: int) -> Callable[..., Tensor]:
    def multiply(operator: Any, *operands: Tensor, **factors: Any) -> Tensor:
        *start, left, right = operands
        result = left.new_empty((*left.shape[:-1], right.shape[-1]))
        for rows in slices(left.shape[-2], step):
            added = (part.expand(result.shape)[..., rows, :] for part in start)
            result[..., rows, :] = operator(*added, left[..., rows, :], right, **factors)
        return result

    return multiply


def _is_wide_and_tall(*operands: Tensor, **_: Any) -> bool:
    rows, _terms, columns = sides(*operands)
    return rows > _MOST_ROWS_IF_WIDE and columns > _WIDEST


def _is_wide_and_tall_layer(inputs: Tensor, weight: Tensor, *_: Any) -> bool:
    return weight.dim() == 2 and len(weight) > _WIDEST and inputs.shape[:-1].numel() > _MOST_ROWS_IF_WIDE


def _probe_wide(device: torch.device) -> bool:
    """Only two rows are compared, since the whole result has 134 MB."""
    rows, weight = numbers(device, _MOST_ROWS_IF_WIDE + 1, 1), numbers(device, _WIDEST + 1, 1)
    expected = rows.cpu()[::_MOST_ROWS_IF_WIDE] * weight.cpu().T
    return all(
        torch.allclose(multiply()[::_MOST_ROWS_IF_WIDE].contiguous().cpu(), expected, atol=0.05)
        for multiply in (lambda: functional.linear(rows, weight), lambda: rows @ weight.T)
    )


def _largest_matrix(*operands: Tensor) -> int:
    rows, terms, columns = sides(*operands)
    return max(rows * terms, terms * columns, rows * columns)


def _is_huge_batch(*operands: Tensor, **_: Any) -> bool:
    left, right = operands[-2:]
    if left.dim() != 3 or right.dim() != 3:
        return False
    return max(left.numel(), right.numel(), left.shape[:2].numel() * right.shape[2]) > limits.UINT32


def _in_batch_pieces(operator: Any, *operands: Tensor, **factors: Any) -> Tensor:
    *start, left, right = operands
    if not (largest := _largest_matrix(*operands)):
        return operator(*operands, **factors)  # which raises
    result = left.new_empty((*left.shape[:2], right.shape[2]))
    for batch in slices(len(left), rows_within(limits.INT32, largest)):
        for rows in slices(left.shape[1], rows_within(limits.INT32, max(right.shape[1:]))):
            added = (part.expand(result.shape)[batch, rows] for part in start)
            result[batch, rows] = operator(*added, left[batch, rows], right[batch], **factors)
    return result


def _has_expanded_factor(*operands: Tensor, **_: Any) -> bool:
    return 0 in operands[-2].stride() or 0 in operands[-1].stride()


def _probe_expanded(device: torch.device) -> Any:
    ones = given(device, 1).expand(64, 64)
    return ones @ numbers(device, 64, 64), numbers(device, 64, 64) @ ones


def _probe_ignored(device: torch.device) -> Any:
    left, right = numbers(device, 2, 3, 4), numbers(device, 2, 4, 3)
    return torch.baddbmm(given(device, [[[nan] * 3] * 3] * 2), left, right, beta=0)


def _is_past_the_grid(*operands: Tensor, **_: Any) -> bool:
    return sides(*operands)[0] > _MOST_ROWS_IN_A_GRID and operands[-1].dtype in (torch.float32, torch.float64)


def _probe_tall(device: torch.device) -> Tensor:
    left = numbers(device, 64, 2).repeat(_MOST_ROWS_IN_A_GRID // 64 + 1, 1)
    return (left @ numbers(device, 2, 2))[-128:]


def _overhangs(left: Tensor, right: Tensor) -> tuple[int, int]:
    """For each factor whose free side lies along its memory, how far the last tile reaches past it."""
    return (
        -left.shape[-2] % _TILE if left.stride(-2) == 1 else 0,
        -right.shape[-1] % _TILE if right.stride(-1) == 1 else 0,
    )


def _has_partial_tile(*operands: Tensor, **_: Any) -> bool:
    is_bfloat16 = operands[-1].dtype == torch.bfloat16
    return is_bfloat16 and all(sides(*operands)) and any(_overhangs(*operands[-2:]))


def _with_whole_tiles(operator: Any, *operands: Tensor, **factors: Any) -> Tensor:
    *start, left, right = operands
    shape, (below, beside) = (*left.shape[:-1], right.shape[-1]), _overhangs(left, right)
    added = (functional.pad(part.expand(shape), (0, beside, 0, below)) for part in start)
    left = functional.pad(left.mT, (0, below)).mT if below else left
    right = functional.pad(right, (0, beside)) if beside else right
    return operator(*added, left, right, **factors)[..., : shape[-2], : shape[-1]].contiguous()


def _in_float64(operator: Any, *operands: Tensor, **factors: Any) -> Tensor:
    return operator(*(part.double() for part in operands), **factors).float()


def _group_by_group(
    _: Any, rows: Tensor, weights: Tensor, ends: Any = None, bias: Any = None, dtype: Any = None
) -> Tensor:
    if ends is None:
        return torch.bmm(rows, weights).to(dtype or rows.dtype)
    result, start = rows.new_zeros((len(rows), weights.shape[2]), dtype=dtype), 0
    for weight, end in zip(weights, ends.tolist(), strict=True):
        result[start:end], start = rows[start:end] @ weight, end
    return result


_IN_PIECES = "The sum is taken in pieces, in float32."

ERRATA = [
    Erratum(
        "long-products",
        "mps",
        f"{TORCH}/issues/177116",
        fault="A matrix product over 32,767 terms or more, as in the backward pass of a large vocabulary's "
        "head, adds in what lies behind its operands.",
        remedy=_IN_PIECES,
        # The mend of torch 2.14 is reported to miss a length of exactly 32,767, which the next row has.
        known=Known("<2.14", chips=_OLD_APPLE_CHIPS),
        mends=[
            Mend(_FLAT, _sums_long, summed_in_pieces, FAULTY_TERMS),
            Mend("linear", _sums_long_in_a_layer, layer_by_products, FAULTY_TERMS),
            Mend("linear_backward", _sums_long_in_backward, _backward_by_products),
        ],
        probe=_probe_long_sum(FAULTY_TERMS + 4),
        trusts_reports=True,
    ),
    Erratum(
        "products-of-32767-terms",
        "mps",
        f"{TORCH}/issues/195163",
        fault="A matrix product over exactly 32,767 terms adds in what lies behind its operands.",
        remedy=_IN_PIECES,
        known=Known(chips=_OLD_APPLE_CHIPS),
        mends=[
            Mend(_FLAT, lambda *parts, **_: sides(*parts)[1] == FAULTY_TERMS, summed_in_pieces, FAULTY_TERMS),
            Mend(
                "linear",
                lambda _, weight, *__: weight.shape[1:] == (FAULTY_TERMS,),
                layer_by_products,
                FAULTY_TERMS,
            ),
            Mend(
                "linear_backward",
                lambda inputs, _, weight, __: (
                    weight.dim() == 2 and FAULTY_TERMS in (len(weight), inputs.shape[:-1].numel())
                ),
                _backward_by_products,
            ),
        ],
        probe=_probe_long_sum(FAULTY_TERMS),
        trusts_reports=True,
    ),
    Erratum(
        "long-batched-products",
        "mps",
        f"{TORCH}/issues/195163",
        fault="A batched product over 32,767 terms or more, as in attention over so many keys, adds in what "
        "lies behind its operands.",
        remedy=_IN_PIECES,
        known=Known(chips=_OLD_APPLE_CHIPS),
        mends=[Mend(f"{_BATCHED} addbmm", _sums_long, summed_in_pieces, FAULTY_TERMS)],
        probe=_probe_long_sum(FAULTY_TERMS, 2),
        trusts_reports=True,
    ),
    Erratum(
        "ignored-operand-is-read",
        "mps",
        f"{TORCH}/issues/187521",
        fault="`baddbmm` with `beta=0` lets NaN through from the buffer that it should ignore, so sliced "
        "attention gives black images.",
        remedy="The kernel is given a zero instead.",
        known=Known("<2.14"),
        mends=[
            Mend(
                "baddbmm addbmm",
                lambda *_, beta=1, **__: beta == 0,
                lambda operator, start, *rest, **factors: operator(start.new_zeros(()), *rest, **factors),
            )
        ],
        probe=_probe_ignored,
    ),
    Erratum(
        "expanded-factor",
        "mps",
        f"{TORCH}/issues/180201",
        fault="A matrix product with an expanded factor, such as the gradient of `y.sum()`, has rows of "
        "zeros.",
        remedy="The factor is made contiguous first.",
        known=Known("<2.12", "<26.4"),
        mends=[
            Mend(_FLAT, _has_expanded_factor, on_contiguous),
            Mend("linear_backward", lambda _, grad, *__: 0 in grad.stride(), on_contiguous),
        ],
        probe=_probe_expanded,
    ),
    Erratum(
        "wide-product-of-many-rows",
        "mps",
        f"{TORCH}/issues/122045",
        fault="A product with more than 32,768 columns and more than 1,024 rows, as a language model's head "
        "on a large batch, is wrong.",
        remedy="The rows are taken in pieces.",
        known=Known("<2.6"),
        mends=[
            Mend(_FLAT, _is_wide_and_tall, _in_row_pieces(_MOST_ROWS_IF_WIDE), _WIDEST),
            Mend("linear", _is_wide_and_tall_layer, layer_by_products, _WIDEST),
        ],
        # It takes 134 MB for a moment. To wait for its trigger would keep a guard on every product.
        probe=_probe_wide,
    ),
    Erratum(
        "huge-batched-product",
        "mps",
        f"{TORCH}/issues/197636",
        fault="A batched product is wrong if an operand or the result has more than 2³² elements.",
        remedy="The batch is taken in pieces.",
        known=Known(system=">=15"),
        # A result has no more elements than its factors' counts multiplied.
        mends=[Mend(_BATCHED, _is_huge_batch, _in_batch_pieces, elements=math.isqrt(limits.UINT32))],
    ),
    Erratum(
        "rows-past-the-grid",
        "rocm",
        f"{ROCM}/legacy-rocm-build/issues/6595",
        fault="A float32 or float64 product leaves the rows after the first 524,288 unwritten.",
        remedy="The rows are taken in pieces.",
        known=Known(system=">=7.1,<7.3", chips=_RDNA4),
        mends=[
            Mend(
                f"{_FLAT} {_BATCHED}",
                _is_past_the_grid,
                _in_row_pieces(_MOST_ROWS_IN_A_GRID),
                _MOST_ROWS_IN_A_GRID,
            )
        ],
        probe=_probe_tall,
        trusts_reports=True,  # the library chooses its kernel by the shape
    ),
    Erratum(
        "partial-bfloat16-tile",
        "rocm",
        f"{ROCM}/rocm-libraries/issues/7992",
        fault="A bfloat16 product reads past a transposed factor whose width is no multiple of 64, such as a "
        "LoRA adapter. Sooner or later that resets the GPU.",
        remedy="The factor is padded with zeros.",
        known=Known(system=">=7.2", chips=_RDNA4),
        mends=[Mend(f"{_FLAT} {_BATCHED}", _has_partial_tile, _with_whole_tiles)],
    ),
    Erratum(
        "float32-products-are-wrong",
        "rocm",
        f"{ROCM}/rocm-libraries/issues/11530",
        fault="Some float32 products are wrong with the rocBLAS that Ubuntu 26.04 brings.",
        remedy="They run in float64.",
        known=None,
        mends=[
            Mend(f"{_FLAT} {_BATCHED}", lambda *parts, **_: parts[-1].dtype == torch.float32, _in_float64)
        ],
        probe=lambda device: numbers(device, 256, 256) @ numbers(device, 256, 256, seed=1),
    ),
    Erratum(
        "grouped-product-crashes",
        "rocm",
        f"{ROCM}/pytorch/issues/3283",
        fault="The grouped product of a mixture of experts ends the process.",
        remedy="The experts are multiplied one by one.",
        known=Known("<2.12", "<7.13", _RDNA4, "Windows"),
        mends=[
            Mend(
                "_grouped_mm",
                lambda rows, weights, ends=None, *_: (
                    weights.dim() == 3 and rows.dim() == 3 - (ends is not None)
                ),
                _group_by_group,
            )
        ],
    ),
]
