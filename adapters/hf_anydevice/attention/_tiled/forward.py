"""The forward pass: softmax built up tile by tile.

A row's weights are exp(score - shift) / total. The two are kept apart because their sum, the
log-sum-exp, forgets the total when a mask has pushed the whole row to the lowest float.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import _dropout
from .._autocast import without_autocast
from .plan import Block
from .slab import Inputs, Slab, Workspace, accumulation_dtype


def allocate_outputs(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    q, rows = inputs.q, inputs.q.shape[:3]
    shift = q.new_empty((*rows, 1), dtype=accumulation_dtype(q))
    return q.new_empty((*rows, inputs.v.shape[3])), shift, torch.empty_like(shift)


def forward(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The output (B, Lq, H, Dv), and each row's shift and total (B, Lq, H, 1)."""
    out, shift, total = allocate_outputs(inputs)
    with without_autocast(inputs.q.device):
        for slab in Workspace(inputs).slabs():
            for whole, part in zip((out, shift, total), _attend_slab(slab), strict=True):
                slab.store(whole, part)
    return out, shift, total


def log_sum_exp(shift: Tensor, total: Tensor) -> Tensor:
    """(B, H, Lq). Like flash_attn's, it is plus infinity for a row that sees nothing."""
    return (shift + total.log()).masked_fill(total == 0, math.inf).squeeze(3).transpose(1, 2).contiguous()


def signed_weights(inputs: Inputs, shift: Tensor, total: Tensor) -> Tensor:
    """The whole softmax (B, H, Lq, Lk) before dropout, negated where dropped."""
    q = inputs.q
    signed = q.new_zeros((*q.shape[:3], inputs.k.shape[1]))
    workspace = Workspace(inputs)
    with without_autocast(q.device):
        for slab in workspace.slabs():
            slab_shift, divisor = slab.fold(shift), slab.fold(total).clamp_min(1)
            for queries, key_runs in workspace.plan.blocks:
                rows = slab.rows(queries)
                for keys in key_runs:
                    tile = slab.tile(slab.q[:, rows], slab.k[:, keys], queries, keys)
                    weights = slab.weights(tile, slab_shift[:, rows]).div_(divisor[:, rows])
                    if (kept := slab.kept(queries, keys)) is not None:
                        weights.mul_(2 * kept - 1)
                    slab.part(signed)[:, :, queries, :, keys].copy_(slab.unfold(weights))
    return signed.transpose(1, 2)


def _attend_slab(slab: Slab) -> tuple[Tensor, Tensor, Tensor]:
    row_count = slab.q.shape[1]
    out = slab.zeros("out", row_count, slab.v.shape[2])
    shift = slab.zeros("shift", row_count, 1).fill_(torch.finfo(out.dtype).min)
    total = slab.zeros("total", row_count, 1)
    for block in slab.workspace.plan.blocks:
        rows = slab.rows(block.queries)
        out[:, rows], shift[:, rows], total[:, rows] = _attend_block(slab, block)

    if slab.sinks is not None:
        sinks = slab.sinks.to(out.dtype)
        raised = torch.maximum(slab.unfold(shift), sinks)
        decay = (slab.unfold(shift) - raised).exp_().view_as(shift)
        out.mul_(decay)
        total.mul_(decay).add_((sinks - raised).exp_().view_as(total))
        shift.copy_(raised.view_as(shift))
    # The largest score adds 1 to the total, so only a row that sees nothing is clamped.
    out.mul_(_dropout.gain(slab.inputs.dropout_p) / total.clamp_min(1))
    return out, shift, total


def _attend_block(slab: Slab, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    queries, (keys, *later_runs) = block
    q_block = slab.q[:, slab.rows(queries)]

    tile = slab.tile(q_block, slab.k[:, keys], queries, keys)
    # A finite shift keeps a hidden row at exp(-inf) = 0, where its own maximum would give NaN.
    shift = tile.scores.amax(2, keepdim=True).clamp_min_(torch.finfo(q_block.dtype).min)
    weights = slab.weights(tile, shift)
    total = weights.sum(2, keepdim=True)
    out = torch.bmm(_drop(slab, weights, queries, keys), slab.v[:, keys])

    for keys in later_runs:
        tile = slab.tile(q_block, slab.k[:, keys], queries, keys)
        raised = torch.maximum(shift, tile.scores.amax(2, keepdim=True))
        decay, shift = shift.sub_(raised).exp_(), raised
        weights = slab.weights(tile, shift)
        total = weights.sum(2, keepdim=True).addcmul_(total, decay)
        out.mul_(decay).baddbmm_(_drop(slab, weights, queries, keys), slab.v[:, keys])
    return out, shift, total


def _drop(slab: Slab, weights: Tensor, queries: slice, keys: slice) -> Tensor:
    kept = slab.kept(queries, keys)
    return weights if kept is None else weights.mul_(kept)
