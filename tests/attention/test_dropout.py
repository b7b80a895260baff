import pytest
import torch
from plain_attention import plain_attention
from torch.utils.checkpoint import checkpoint

from hf_anydevice.attention import flash_attn_func, force_kernel

LENGTH, HEADS = 96, 2


def inputs(device):
    torch.manual_seed(0)
    return [torch.randn(1, LENGTH, HEADS, LENGTH).to(device).requires_grad_() for _ in "qkv"]


def kept_weights(q, k, dropout_p, seed):
    """(H, Lq, Lk). With the identity for values, the output is the weights."""
    torch.manual_seed(seed)
    identity = torch.eye(LENGTH)[None, :, None].expand(1, -1, HEADS, -1).contiguous().to(q.device)
    return flash_attn_func(q, k, identity, dropout_p)[0].transpose(0, 1).cpu() != 0


@pytest.mark.parametrize("kernel", ["tiled", "native"])
@pytest.mark.parametrize("dropout_p", [0.001, 0.17, 0.5, 0.9])
def test_backward_drops_what_forward_dropped(kernel, dropout_p, device, set_tile_bytes):
    set_tile_bytes(2**12)
    leaves = inputs(device)
    with force_kernel(kernel):
        kept = kept_weights(*leaves[:2], dropout_p, seed=1)
        torch.manual_seed(1)
        out = flash_attn_func(*leaves, dropout_p)
    assert abs(1 - kept.float().mean() - dropout_p) < 0.01
    exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    want, _ = plain_attention(*(leaf[0] for leaf in exact), dropout_p=dropout_p, kept=kept)
    pairs = zip(
        torch.autograd.grad(out.square().sum(), leaves),
        torch.autograd.grad(want.square().sum(), exact),
        strict=True,
    )
    for got, expected in ((out[0], want), *pairs):
        assert (got.cpu() - expected).norm() < 1e-5 * expected.norm()


def test_drops_are_independent_across_rows_columns_heads_and_calls(device):
    q, k, _ = inputs(device)
    with force_kernel("tiled"):
        first, second = (kept_weights(q, k, 0.5, seed).float() * 2 - 1 for seed in (1, 2))
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(1, 2)):
        assert (first * other).mean().abs() < 0.04
    corners = first * first.roll(1, 1) * first.roll(1, 2) * first.roll((1, 1), (1, 2))
    assert corners.mean().abs() < 0.04


def test_what_is_dropped_does_not_depend_on_the_tiles(device, set_tile_bytes):
    q, k, _ = inputs(device)
    with force_kernel("tiled"):
        whole = kept_weights(q, k, 0.3, seed=1)
        set_tile_bytes(2**10)
        assert torch.equal(kept_weights(q, k, 0.3, seed=1), whole)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_it(reentrant, device):
    def attend(q, k, v):
        return flash_attn_func(q, k, v, 0.4, causal=True)

    results = []
    for run in (attend, lambda *leaves: checkpoint(attend, *leaves, use_reentrant=reentrant)):
        leaves = inputs(device)
        out = run(*leaves)
        out.sum().backward()
        results.append([tensor.cpu() for tensor in (out, *(leaf.grad for leaf in leaves))])
    torch.testing.assert_close(*results, atol=0, rtol=0)
