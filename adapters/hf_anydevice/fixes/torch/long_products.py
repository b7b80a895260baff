"""Matrix products that are wrong when they sum over many terms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...ops.kernels import kernel_library, override, stock_kernel
from ...patching import Condition, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "long-products",
    "torch",
    symptom="A matrix product over 32,767 terms or more, as in the backward pass of a large vocabulary's "
    "head, adds in whatever lies behind its operands, with no error.",
    upstream="https://github.com/pytorch/pytorch/issues/195163",
    when=[
        Condition(
            lambda backend: backend.faulty_sum_length is not None,
            "this device is not known to get long products wrong",
        )
    ],
)
def long_products(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops import schemas
    from ._long_sums import LongSums

    sums, key = (
        LongSums(backend.faulty_sum_length or 0),
        torch._C._dispatch_key_for_device(backend.device_type),
    )
    library = kernel_library(torch, patch)
    for name in backend.faulty_products:
        operator = schemas.operator(name)
        # Without a kernel of its own, `linear` is made of the others.
        is_own = not name.startswith("linear") or schemas.has_kernel(operator, key)
        if is_own and (stock := stock_kernel(operator, key)):
            override(library, operator, sums.kernel(name, stock), key, with_keyset=True)
