"""Calls of SDPA that are not 4-D, outgrow one tensor or forbid the math kernel. test_devices.py runs this.

The device either has too little memory for the scores of 1,100 tokens, or takes no tensor of that size.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from hf_anydevice import backends
from hf_anydevice.attention import flash_attn_func

LONG = 1100
switches = torch.backends.cuda


def states(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("needs_grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    ("queries", "keys", "mask", "options"),
    [
        ((1, 1), (1, 1), None, {}),
        ((), (), None, {"is_causal": True}),
        ((2,), (2,), (1, LONG, LONG), {}),
        ((2,), (), (LONG, LONG), {}),
        ((4,), (2,), None, {"enable_gqa": True}),
        ((2, 2, 1), (1, 2, 1), (2, 1, 1, 1, LONG), {}),
        ((1, 1), (2, 1), None, {}),
    ],
    ids=["4-D", "2-D", "3-D", "shared-keys", "grouped", "5-D", "shared-queries"],
)
def test_scores_that_do_not_fit(queries, keys, mask, options, needs_grad, device):
    if "enable_gqa" in options and torch.__version__ < "2.5":
        pytest.skip("this torch has no grouped heads")
    results = []
    for place in (device, "cpu"):
        parts = [states(*lead, LONG, 8, seed=seed) for seed, lead in enumerate((queries, keys, keys))]
        parts = [part.to(place).requires_grad_(needs_grad) for part in parts]
        seen = mask and (states(*mask) > -1).to(place)
        out = functional.scaled_dot_product_attention(*parts, seen, **options)
        gradients = torch.autograd.grad(out.square().sum(), parts) if needs_grad else ()
        results.append([part.cpu() for part in (out, *gradients)])
    assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_wrong_call_that_is_large_still_raises(device):
    query, key = states(3, LONG, 8).to(device), states(2, LONG, 8).to(device)
    with pytest.raises(RuntimeError, match="size"):
        functional.scaled_dot_product_attention(query, key, key)


def test_a_mac_takes_no_more_values_than_an_int_counts(device):
    assert backends.for_device(device).fits_one_tensor(2**31 - 1, 1)
    assert backends.for_device(device).fits_one_tensor(2**31, 1) == (device.type != "mps")


@contextlib.contextmanager
def math_switched_off():
    switches.enable_math_sdp(False)
    try:
        yield
    finally:
        switches.enable_math_sdp(True)


SPELLINGS = {
    "flash": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    "cudnn": lambda: sdpa_kernel([SDPBackend.CUDNN_ATTENTION]),
    "older": lambda: switches.sdp_kernel(enable_flash=True, enable_math=False, enable_mem_efficient=False),
    "switch": math_switched_off,
}


@pytest.mark.parametrize("length", [12, LONG])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_math_kernel_is_forbidden(spelling, length, device):
    here = states(1, 1, length, 8)
    expected, there = functional.scaled_dot_product_attention(here, here, here), here.to(device)
    with SPELLINGS[spelling]():
        out = functional.scaled_dot_product_attention(query=there, key=there, value=there)
        flash = flash_attn_func(*[there.transpose(1, 2)] * 3).transpose(1, 2)
        assert not switches.math_sdp_enabled()
    assert_close([out.cpu(), flash.cpu()], [expected, expected])


@pytest.mark.filterwarnings("ignore")
def test_the_cpu_still_refuses():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match="No viable backend"):
        functional.scaled_dot_product_attention(*[states(1, 1, 4, 8)] * 3)


def test_threads_share_the_switch(device):
    there = states(1, 1, 12, 8).to(device)
    with math_switched_off(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: functional.scaled_dot_product_attention(*[there] * 3), range(100)))
        assert not switches.math_sdp_enabled()
    assert all(torch.equal(result, results[0]) for result in results)


def test_torchs_own_module_under_a_default_device(device):
    layer, here = torch.nn.MultiheadAttention(8, 2), states(5, 1, 8)
    expected = layer(here, here, here, need_weights=False)[0]
    layer.to(device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.device(device):
        out = layer(*[here.to(device)] * 3, need_weights=False)[0]
    assert_close(out.cpu(), expected)


def test_compiled_code_forbids_the_math_kernel(device):
    if device.type == "mps":
        pytest.skip("Metal ignores the switches, or has a fused kernel for this call")

    def attend(x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(x, x, x)

    here = states(1, 2, 12, 8)
    out = torch.compile(attend, backend="aot_eager", fullgraph=True)(here.to(device))
    assert_close(out.cpu(), attend(here))
