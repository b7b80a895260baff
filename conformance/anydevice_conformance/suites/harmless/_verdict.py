"""Whether the fixes harmed a case."""

from __future__ import annotations

from collections.abc import Sequence

from . import _differences
from ._cases import FEATURES
from ._intended import Intended
from ._observation import Observation
from ._trial import Case
from ._twin import Twin


class StockIsWrong(Exception):
    """There is nothing to harm."""


def harm_in(
    case: Case, patched: Observation, stock: Observation, twin: Twin, intended: Sequence[Intended] = ()
) -> list[str]:
    """`twin` is asked for further stock runs, and only where the two observations differ."""
    if stock.error:
        raise StockIsWrong(f"Stock fails here: {stock.error.splitlines()[0]}")
    if patched.error:
        return [f"raises {patched.error}"]

    costs, bound, wanted = patched.costs, stock.costs, None
    for entry in intended:
        if entry.does_more_work:
            bound = patched.costs
        if entry.values_of or entry.values_of_cpu:
            wanted = twin.observe(case._replace(**entry.values_of or {}), entry.values_of_cpu)
    for entry in intended:
        costs = entry.deducted_from(costs, bound)
    if wanted:
        off = _differences.in_values(patched.values, wanted.values, FEATURES[case.feature].tolerance)
    else:
        off = _off_from_stock(case, patched, stock, twin, costs.operators == stock.costs.operators)
    return off + _differences.in_costs(costs, bound)


def _off_from_stock(
    case: Case, patched: Observation, stock: Observation, twin: Twin, ran_the_same: bool
) -> list[str]:
    tolerance = FEATURES[case.feature].tolerance
    off = _differences.in_values(patched.values, stock.values, 0 if ran_the_same else tolerance)
    if off and ran_the_same and _differences.in_values(twin.observe(case).values, stock.values, 0):
        # Some kernels add in no fixed order, so that stock does not repeat its own last bits.
        off = _differences.in_values(patched.values, stock.values, tolerance)
    if off and _only_patched_agrees_with_cpu(case, patched, stock, twin):
        raise StockIsWrong("Stock differs from the CPU here, and patched does not.")
    return off


def _only_patched_agrees_with_cpu(case: Case, patched: Observation, stock: Observation, twin: Twin) -> bool:
    """That stock differs is not enough: with dropout, every device differs from the CPU."""
    on_cpu, tolerance = twin.observe(case, on_cpu=True), FEATURES[case.feature].tolerance
    patched_is_off, stock_is_off = (
        bool(_differences.in_values(side.values, on_cpu.values, tolerance)) for side in (patched, stock)
    )
    return stock_is_off and not patched_is_off
