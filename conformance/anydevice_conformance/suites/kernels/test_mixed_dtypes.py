"""Operands of different kinds, as masks, counts and Python numbers are. torch's samples mix none."""

from __future__ import annotations

import contextlib
import itertools

import pytest
import torch

from ._verdict import computes, numbers, verified

_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float16, torch.float32)
_OPERATORS = """
    add sub rsub mul div floor_divide remainder pow maximum minimum clamp clamp_min clamp_max eq lt
    add_ sub_ mul_ copy_
"""


@pytest.mark.parametrize("name", _OPERATORS.split())
def test_operands_of_different_kinds_meet(device: torch.device, name: str) -> None:
    values = numbers(torch.device("cpu"), torch.float32, 12).abs() * 3 + 1
    operands = [
        (values > 3 if dtype == torch.bool else values.to(dtype)).to(device)
        for dtype in _DTYPES
        if computes(device, dtype)
    ]
    operator = getattr(torch, name, None) or getattr(torch.Tensor, name)
    with verified(device):
        for left, right in itertools.product(operands, [*operands, True, 2, 2.5, torch.tensor(2.5)]):
            with contextlib.suppress(RuntimeError, TypeError):  # a refusal is no wrong number
                operator(left.flip(0), right)
