"""Operators that pick or place elements."""

from __future__ import annotations

from ..call import Call
from ..catalogue import fault
from ..effects import host


@fault("188756 187109", "index_select", torch="<2.14", probe=False)
def lookup_in_huge_table(call: Call) -> None:
    """`embedding` and `index_select` give zeros for the rows that lie past a table's first 2^31 elements."""
    table, limit = call.self, call.limit(2**31)
    if table.numel() > limit:
        result, dim = call.result, call.dim % table.dim()
        ends = (host(call.index).long().flatten() + 1) * table.shape[dim + 1 :].numel()
        result.index_fill_(dim, (ends > limit).nonzero().flatten(), 0)


@fault("189960 189965", "cat", torch=">=2.10,<2.15", probe=False)
def huge_concatenation(call: Call) -> None:
    """`cat` writes only the first 2^31 elements of its result, unless one dimension is that long."""
    limit = call.limit(2**31)
    if call.run().numel() > limit > max(call.run().shape):
        call.result.as_strided([call.run().numel()], [1])[limit:] = 0


@fault("163327", "scatter_add")
def scatter_add_at_offset_unwritten(call: Call) -> None:
    """`scatter_add_` writes nothing into a view with a storage offset."""
    if call.written and call.target.storage_offset():
        call.skip()


@fault("176159", "index_add", system="<15")
def permuted_index_add_unwritten(call: Call) -> None:
    """`index_add_` writes nothing into a tensor that is not contiguous."""
    if call.written and not call.target.is_contiguous():
        call.skip()


@fault("176171", "masked_fill", torch="<2.12", system="<15")
def strided_masked_fill_unwritten(call: Call) -> None:
    """`masked_fill_` writes nothing into a tensor that is not contiguous."""
    if call.written and not call.target.is_contiguous():
        call.skip()


@fault("175576 175622", "masked_scatter", torch="<2.12")
def masked_scatter_changes_operand(call: Call) -> None:
    """`masked_scatter` resizes its source to the flat run of elements that it used."""
    used = int(host(call.mask).expand_as(call.result).sum())
    call.source.resize_(used)
