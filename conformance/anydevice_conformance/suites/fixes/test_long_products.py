"""Matrix products that sum over a large vocabulary, or over many tokens."""

from __future__ import annotations

from collections.abc import Callable

import pytest
import torch
from torch.nn import functional

_LONG = 33_001
# Each with the shapes of its operands.
_PRODUCTS: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "head": (functional.linear, [(2, 8, 16), (_LONG, 16), (_LONG,)]),
    "wide-layer": (functional.linear, [(2, 8, _LONG), (16, _LONG), (16,)]),
    "many-tokens": (functional.linear, [(_LONG, 16), (16, 16)]),
    "flat": (lambda *parts: torch.addmm(*parts, beta=3, alpha=0.5), [(16,), (16, _LONG), (_LONG, 16)]),
    "batched": (torch.matmul, [(2, 16, _LONG), (2, _LONG, 16)]),
    "batched-and-added": (torch.baddbmm, [(1, 16), (1, 16, _LONG), (1, _LONG, 16)]),
}


@pytest.mark.fix("kernel-errata", fails_with="Tensor-likes are not close")
@pytest.mark.parametrize("name", _PRODUCTS)
def test_a_long_product_is_right_with_its_gradients(device: torch.device, name: str) -> None:
    if device.type != "mps":
        pytest.skip("the suite `kernels` tries other devices")
    product, shapes = _PRODUCTS[name]
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator) for shape in shapes]
    upstream = torch.randn(product(*operands).shape, generator=generator)

    def results(place: torch.device | str) -> list[torch.Tensor]:
        torch.full((2**21,), 100.0, device=place)  # fresh memory is zero, and would hide a read past the end
        parts = [operand.to(place, copy=True).requires_grad_() for operand in operands]
        result = product(*parts)
        return [part.cpu() for part in (result, *torch.autograd.grad(result, parts, upstream.to(place)))]

    torch.testing.assert_close(results(device), results("cpu"), rtol=1e-3, atol=0.05)
