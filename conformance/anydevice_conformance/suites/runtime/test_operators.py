"""Which operators are missing, and what happens then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from anydevice_simulator import releases

_LATE_ON_MPS: dict[str, Callable[[Tensor], Any]] = {
    "_ctc_loss": lambda x: functional.ctc_loss(x[:, None], x[:1, :2].long(), [4], [2]),  # type: ignore[arg-type]
    "_upsample_bilinear2d_aa_backward": lambda x: (
        functional.interpolate(x.requires_grad_()[None, None], (2, 2), mode="bilinear", antialias=True)
        .sum()
        .backward()
    ),
    "_linalg_eigh": torch.linalg.eigh,
    "linalg_matrix_exp": torch.linalg.matrix_exp,
    "poisson": torch.poisson,
    "take": lambda x: x.take(x[0].long()),
    "mode": torch.mode,
}
_REFUSED_ON_MPS: dict[str, Callable[[Tensor], Tensor]] = {
    "half-conv-transpose3d": lambda x: functional.conv_transpose3d(x[None].half(), x[None].half()),
    "integer-convolution": lambda x: functional.conv2d(x.long(), x.long()),
    "integer-linear": lambda x: functional.linear(x.long(), x[0, 0].long()),
    "uint8-bicubic": lambda x: functional.interpolate(x.byte(), 3, mode="bicubic"),
    "uint8-antialiased": lambda x: functional.interpolate(x.byte(), 3, mode="bilinear", antialias=True),
}
_PRESENT: dict[str, Callable[[Tensor], Tensor]] = {
    "isin": lambda x: torch.isin(x.long(), x[0].long()),
    "histc": lambda x: torch.histc(x, 4, 0, 16),
    "cumsum": lambda x: x.long().cumsum(1),
    "unique": lambda x: x.long().unique(),
    "topk": lambda x: x.topk(2).indices,
}


@pytest.mark.of("mps")
@pytest.mark.parametrize("name", _LATE_ON_MPS)
def test_an_operator_raises_until_its_release(name: str, device: torch.device) -> None:
    if releases.MPS_OPERATORS[name]():
        _LATE_ON_MPS[name](torch.ones(4, 4, device=device))
        return
    operator = name.removesuffix("_backward")  # an old release may lack its forward pass too
    with pytest.raises(NotImplementedError, match=f"aten::{operator}.*not currently implemented for the MPS"):
        _LATE_ON_MPS[name](torch.ones(4, 4, device=device))


@pytest.mark.of("mps")
def test_only_the_full_svd_falls_back_by_itself_until_its_release(device: torch.device) -> None:
    matrix = torch.eye(2, device=device)
    assert torch.linalg.svd(matrix).S.tolist() == [1, 1]
    if not releases.MPS_OPERATORS["_linalg_svd"]():
        with pytest.raises(NotImplementedError, match="aten::_linalg_svd"):
            torch.linalg.svdvals(matrix)


@pytest.mark.of("mps")
@pytest.mark.parametrize("name", _REFUSED_ON_MPS)
def test_a_kernel_refuses_a_type(name: str, device: torch.device) -> None:
    with pytest.raises(RuntimeError):
        _REFUSED_ON_MPS[name](torch.ones(1, 1, 2, 2, device=device))


@pytest.mark.of("mlu")
def test_bucketize_has_no_kernel(device: torch.device) -> None:
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::bucketize.Tensor", "PrivateUse1")


@pytest.mark.parametrize("name", _PRESENT)
def test_an_operator_that_generation_needs_works(name: str, device: torch.device) -> None:
    values = torch.arange(16.0).view(4, 4)
    assert torch.equal(_PRESENT[name](values.to(device)).cpu(), _PRESENT[name](values))


@pytest.mark.of("mps")
def test_adaptive_pooling_needs_a_size_that_divides_until_its_release(device: torch.device) -> None:
    image = torch.arange(49.0).view(1, 1, 7, 7)
    if releases.MPS_POOLS_TO_ANY_SIZE():
        pooled = functional.adaptive_avg_pool2d(image.to(device), 3)
        torch.testing.assert_close(pooled.cpu(), functional.adaptive_avg_pool2d(image, 3))
        return
    with pytest.raises(RuntimeError, match="divisible"):
        functional.adaptive_avg_pool2d(image.to(device), 3)


@pytest.mark.of("mps")
def test_the_fallback_variable_is_read_only_as_torch_loads(in_new_process: Callable[..., str]) -> None:
    code = """
        os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"
        try:
            print(torch.ones(1, device=DEVICE).mode().values.device.type)
        except NotImplementedError:
            print("missing")
    """
    assert in_new_process(code, PYTORCH_ENABLE_MPS_FALLBACK="0") == "missing"
    assert in_new_process(code, PYTORCH_ENABLE_MPS_FALLBACK="1") == "mps"


@pytest.mark.of("mps")
def test_collectives_do_not_take_its_tensors(in_new_process: Callable[..., str]) -> None:
    outcome = in_new_process("""
        from torch import distributed
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        try:
            distributed.all_reduce(torch.ones(1, device=DEVICE))
            print("reduced")
        except RuntimeError:
            print("refused")
    """)
    assert outcome == "refused"
