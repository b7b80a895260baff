"""The tiled kernel against finite differences, in every mode that autograd has."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from hf_anydevice.attention import flash_attn_func, force_kernel
from hf_anydevice.attention._tiled import derivatives

CALLS = {
    "plain": {},
    "causal rows that see nothing": {"causal": True},
    "window and softcap": {"window_size": (1, 1), "softcap": 0.7},
    "alibi and dropout": {"alibi_slopes": torch.tensor([0.5, 0.2]), "dropout_p": 0.3},
    "sinks": {"causal": True},
}


@pytest.fixture(params=CALLS)
def call(request, monkeypatch):
    monkeypatch.setattr(derivatives, "device_tile_bytes", lambda device: 100)  # two queries a part
    torch.manual_seed(0)
    shapes = [(1, 4, 2, 2), (1, 3, 1, 2), (1, 3, 1, 2), *[(2,)] * (request.param == "sinks")]

    def attend(q, k, v, sinks=None):
        torch.manual_seed(1)
        with force_kernel("tiled"):
            return flash_attn_func(q, k, v, s_aux=sinks, **CALLS[request.param])

    return attend, [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_backward_forward_and_batches_of_both(call, request):
    draws = "dropout" in request.node.name  # torch refuses random numbers within a batch of tangents
    modes = {"check_forward_ad": True, "check_batched_grad": True, "check_batched_forward_grad": not draws}
    assert gradcheck(*call, fast_mode=True, **modes)


def test_second_order(call):
    assert gradgradcheck(*call, fast_mode=True, check_fwd_over_rev=True, check_batched_grad=True)


def test_torch_func_agrees_with_the_two_passes(call):
    attend, inputs = call
    expected = torch.autograd.grad(attend(*inputs).square().sum(), inputs)
    every = tuple(range(len(inputs)))
    got = torch.func.grad(lambda *inputs: attend(*inputs).square().sum(), every)(*inputs)
    torch.testing.assert_close(got, expected)
