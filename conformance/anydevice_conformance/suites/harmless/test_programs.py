"""Each case runs patched in this process, and stock in its twin."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from ._cases import BERT_BASE, CASES, FEATURES, FIRST_IN_A_PROCESS
from ._intended import intended_for
from ._observation import Observation, observe
from ._trial import Case
from ._twin import Twin
from ._verdict import StockIsWrong, harm_in

_FULL_SIZE = "ANYDEVICE_CONFORMANCE_FULL_SIZE"


@pytest.fixture(scope="module")
def twin(device: torch.device) -> Iterator[Twin]:
    if device.type == "cpu" or os.environ.get("HF_ANYDEVICE") == "0":
        pytest.skip("The patched run of this test makes its own stock and CPU runs.")
    with contextlib.closing(Twin(device, is_stock=True)) as started:
        yield started


def _named(cases: list[Case]) -> list[Any]:
    return [pytest.param(case, id=case.name, marks=list(_marks(case))) for case in cases]


def _marks(case: Case) -> Iterator[pytest.MarkDecorator]:
    yield pytest.mark.feature(f"no harm: {FEATURES[case.feature].topic}")
    is_second_derivative = case.feature in ("gradient_penalty", "hessian_product")
    if is_second_derivative or (case.family, case.size) != ("sdpa", "short"):
        yield pytest.mark.large


def _assert_no_harm(
    case: Case, device: torch.device, patched: Observation, stock: Observation, twin: Twin
) -> None:
    try:
        harm = harm_in(case, patched, stock, twin, intended_for(case, device))
    except StockIsWrong as reason:
        pytest.skip(str(reason))
    if harm:
        pytest.fail("\n".join(harm), pytrace=False)


@pytest.mark.parametrize("case", _named(CASES))
def test_no_harm(case: Case, device: torch.device, twin: Twin) -> None:
    twin.begin(case)
    patched = observe(case, device)
    _assert_no_harm(case, device, patched, twin.finish(), twin)


@pytest.mark.parametrize("case", _named(FIRST_IN_A_PROCESS))
def test_no_harm_to_the_first_program_of_a_process(case: Case, device: torch.device, twin: Twin) -> None:
    with contextlib.closing(Twin(device, is_stock=False)) as fresh:
        patched = fresh.observe(case)
    _assert_no_harm(case, device, patched, twin.observe(case), twin)


@pytest.mark.skipif(not os.environ.get(_FULL_SIZE), reason=f"Takes minutes and 16 GiB. Set {_FULL_SIZE}=1.")
@pytest.mark.parametrize("case", _named([BERT_BASE]))
def test_a_step_of_bert_base_makes_the_same_calls(case: Case, device: torch.device, twin: Twin) -> None:
    # One after the other, and each in a process that then ends: a device may have room for only one.
    sides = []
    for is_stock in (True, False):
        with contextlib.closing(Twin(device, is_stock, seconds=1800)) as fresh:
            sides.append(fresh.observe(case))
    stock, patched = sides
    _assert_no_harm(case, device, patched, stock, twin)
    assert patched.costs == stock.costs
