"""Fixed tiles on a device that compiles each shape. test_devices.py runs this on a simulated one."""

import pytest
import torch
from torch.testing import assert_close

from anydevice_conformance.suites.harmless._meter import Meter
from hf_anydevice.attention import flash_attn_func, flash_attn_varlen_func, force_kernel


def results(device, sizes, **options):
    batch, queries, keys, heads, key_heads = sizes
    draws = torch.Generator().manual_seed(0)
    shapes = (batch, queries, heads, 8), (batch, keys, key_heads, 8), (batch, keys, key_heads, 8)
    parts = [torch.randn(shape, generator=draws).to(device).requires_grad_() for shape in shapes]
    options = {name: one.to(device) if torch.is_tensor(one) else one for name, one in options.items()}
    with force_kernel("tiled"):
        output = flash_attn_func(*parts, **options)
    return [one.cpu() for one in (output, *torch.autograd.grad(output.square().sum(), parts))]


@pytest.mark.parametrize(
    "sizes", [(3, 150, 150, 2, 2), (1, 70, 333, 4, 1), (2, 300, 90, 3, 1), (1, 1100, 1100, 2, 1)]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (40, 7)}, {"window_size": (9, -1), "softcap": 3.0}],
    ids=str,
)
def test_padded_tiles_give_what_exact_ones_do(sizes, options, device):
    slopes = torch.rand(sizes[0], sizes[3], generator=torch.Generator().manual_seed(1)) / 50
    for more in ({}, {"alibi_slopes": slopes}):
        assert_close(*(results(on, sizes, **options, **more) for on in (device, "cpu")), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "key_heads", "dropout_p"), [(2, 2, 0.0), (4, 1, 0.0), (3, 1, 0.0), (2, 2, 0.1)]
)
def test_varied_lengths_and_batches_take_at_most_eight_shapes(heads, key_heads, dropout_p, device):
    with Meter(device) as meter:
        for batch, length in enumerate((2300, 1400, 777, 513, 260, 129, 64, 33), 1):
            results(
                device, (batch // 3 + 1, length, length, heads, key_heads), causal=True, dropout_p=dropout_p
            )
        for lengths in ([40, 300, 41], [700, 90, 350, 20]):
            bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
            q, k = (
                torch.ones(sum(lengths), count, 8, device=device, requires_grad=True)
                for count in (heads, key_heads)
            )
            with force_kernel("tiled"):
                flash_attn_varlen_func(
                    q, k, k, bounds, bounds, 700, 700, dropout_p, causal=True
                ).sum().backward()
    assert 2 <= len(meter.costs.matmul_shapes) <= 8, sorted(meter.costs.matmul_shapes)
