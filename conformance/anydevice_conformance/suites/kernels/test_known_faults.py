"""Calls that bug reports and release notes name."""

from __future__ import annotations

import pytest
import torch

from ._verdict import CASES, verified


@pytest.mark.parametrize("name", CASES)
def test_a_reported_call_is_right(device: torch.device, name: str) -> None:
    case = CASES[name]
    print("Seen in", case.source)
    with verified(device, case.dtype) as report:
        case.run(device, case.dtype)
    assert not report.unchecked
