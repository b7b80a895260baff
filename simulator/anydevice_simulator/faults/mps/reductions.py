"""Sums, extremes, scans and sorting."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import abort, host, one_in


@fault("187976 191104", "amax amin", torch="==2.13")
def extreme_of_int64_is_zero(call: Call) -> None:
    """`amax` and `amin` over fewer than 1,024 values of int64 count a zero among them."""
    if call.self.dtype == torch.int64 and call.self.numel() < 1024 * call.run().numel():
        call.result.clamp_(**{"min" if call.name == "amax" else "max": 0})


@fault("178497", "sum mean nansum count_nonzero trace", chips="", probe=False)
def large_sum_now_and_then(call: Call) -> None:
    """One sum in twenty over 2^23 elements or more loses a part. The real rate is unknown."""
    if call.self.numel() >= 2**23 and one_in(20):
        call.result.copy_(call.result * 0.75)


@fault("197235 198495", "var std var_mean", torch="<2.15", system=">=27", probe=False)
def large_variance_now_and_then(call: Call) -> None:
    """One variance in twenty over 2^21 elements or more is 12% off. The real rate is unknown."""
    if call.self.numel() >= 2**21 and one_in(20):
        (call.result[0] if call.name == "var_mean" else call.result).mul_(1.12)


@fault("187105 184844 154881", "cumsum cumprod sort", torch="<2.14", probe=False)
def scan_along_outer_dimension(call: Call) -> None:
    """`cumsum`, `cumprod` and `sort` abort along a dimension that is not among the last four."""
    rank = call.self.dim()
    if rank > 4 and call.dim % rank < rank - 4:
        abort("MPSNDArrayScan.mm: failed assertion `This class only supports axis = 0, 1, 2, 3'")


@fault("183885", "sort", torch="<2.13")
def long_strided_sort(call: Call) -> None:
    """Sorting along any but the last dimension, which is longer than 2^22, gives wrong indices."""
    rank = call.self.dim()
    if rank > 1 and call.dim % rank < rank - 1 and call.self.shape[-1] > call.limit(2**22):
        indices = call.result[1]
        indices.copy_(indices.roll(1, -1))


@fault("184620", "sort", torch="==2.12")
def sort_misplaces_extremes(call: Call) -> None:
    """`sort` pads to a power of two with True, NaN or the largest integer, and the padding wins ties."""
    values, indices = call.result
    length = values.shape[call.dim] if values.dim() else 1
    if length & (length - 1) and not call.descending:
        last = values.select(call.dim, -1)
        if values.dtype != torch.bool:
            last = last.isnan() if values.is_floating_point() else last == torch.iinfo(values.dtype).max
        indices.select(call.dim, -1).masked_fill_(last, length)


@fault("195595 184780", "_unique _unique2", torch="<2.14")
def unique_of_large_integers(call: Call) -> None:
    """The inverse that `unique` gives for int64 confuses values that float32 cannot tell apart."""
    if call.return_inverse and call.self.dtype == torch.int64:
        values, inverse = call.result[:2]
        inverse.copy_(torch.searchsorted(values.float(), host(call.self).float().contiguous()))
