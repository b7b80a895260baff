"""Attention written out, and flash_attn's rule for how far a kernel may be from it."""

import math

import torch

# The rule compares with plain attention in the same dtype, whose error can be nil by luck.
_ROUNDINGS_ALLOWED = {torch.float64: 256, torch.float32: 128, torch.float16: 0.5, torch.bfloat16: 0.5}


def plain_attention(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    s_aux=None, dropout_p=0.0, kept=None,
):  # fmt: skip
    """One sequence: q (Lq, H, D), k and v (Lk, Hk, D). Gives the output and the log-sum-exp (H, Lq)."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("qhd,khd->hqk", q, k * scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * ahead.abs()).to(q.dtype)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -math.inf)
    # One more column: the sink, or else something for a row that sees nothing to attend to.
    blind = hidden.all(1, keepdim=True)
    extra = torch.where(blind, 0.0, -math.inf).to(q.dtype) if s_aux is None else s_aux[:, None, None]
    scores = torch.cat((scores, extra.expand(q.shape[1], len(q), 1)), 2)
    weights = scores.softmax(2)[..., :-1]
    if kept is not None:
        weights = weights * kept / (1 - dropout_p)
    lse = scores.logsumexp(2).masked_fill(blind[:, 0] & (s_aux is None), math.inf)
    return torch.einsum("hqk,khd->qhd", weights, v), lse


def assert_within_rule(got, exact, baseline, multiple, what):
    assert got.shape == exact.shape, what
    assert got.dtype == baseline.dtype, what
    if got.numel():
        error, allowed = ((tensor.double() - exact).abs().max().item() for tensor in (got.cpu(), baseline))
        floor = _ROUNDINGS_ALLOWED[got.dtype] * torch.finfo(got.dtype).eps * max(1, exact.abs().max().item())
        assert error <= multiple * allowed + floor, f"{what}: {error:.3g} off, plain attention {allowed:.3g}"
