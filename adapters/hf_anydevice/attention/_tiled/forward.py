"""The forward pass: softmax built up tile by tile.

A row's weights are exp(score - shift) / total. The two are kept apart because their sum, the
log-sum-exp, forgets the total when a mask has pushed the whole row to the lowest float.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...ops.autocast import without_autocast
from .. import _dropout
from .plan import Block
from .slab import Inputs, Slab, Workspace, accumulation_dtype, add_product, divisor


def allocate_outputs(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    q, rows = inputs.q, inputs.q.shape[:3]
    shift = q.new_empty((*rows, 1), dtype=accumulation_dtype(q))
    return q.new_empty((*rows, inputs.v.shape[3])), shift, torch.empty_like(shift)


def forward(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The output (B, Lq, H, Dv), and each row's shift and total (B, Lq, H, 1)."""
    out, shift, total = allocate_outputs(inputs)
    with without_autocast(inputs.q.device):
        for slab in Workspace(inputs).slabs():
            for whole, part in zip((out, shift, total), _attend_slab(slab, out, shift, total), strict=True):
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
            slab_shift, totals = slab.fold(shift), divisor(slab.fold(total))
            for queries, key_runs in workspace.plan.blocks:
                rows = slab.rows(queries)
                for keys in key_runs:
                    tile = slab.tile(slab.q[:, rows], slab.k[:, keys], queries, keys)
                    weights = slab.weights(tile, slab_shift[:, rows]).div_(totals[:, rows])
                    if (kept := slab.kept(queries, keys)) is not None:
                        weights.mul_(2 * kept - 1)
                    slab.part(signed)[:, :, queries, :, keys].copy_(slab.unfold(weights))
    return signed.transpose(1, 2)


def _attend_slab(slab: Slab, out: Tensor, shift: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    out, total = slab.zeros("out", out), slab.zeros("total", total)
    shift = slab.zeros("shift", shift).fill_(slab.lowest_shift)
    for block in slab.workspace.plan.blocks:
        rows = slab.rows(block.queries)
        shift[:, rows], total[:, rows] = _attend_block(slab, block, out[:, rows])

    if slab.sinks is not None:
        sinks = slab.sinks.to(out.dtype)
        raised = torch.maximum(slab.unfold(shift), sinks)
        decay = (slab.unfold(shift) - raised).exp_().reshape(shift.shape)
        out.mul_(decay)
        total.mul_(decay).add_((sinks - raised).exp_().reshape(total.shape))
        slab.unfold(shift).copy_(raised)
    out.mul_(_dropout.gain(slab.inputs.dropout_p) / divisor(total))
    return out, shift, total


def _attend_block(slab: Slab, block: Block, out: Tensor) -> tuple[Tensor, Tensor]:
    """Adds the block's values up in `out`, and gives its rows' shifts and totals."""
    queries, (keys, *later_runs) = block
    q_block = slab.q[:, slab.rows(queries)]

    tile = slab.tile(q_block, slab.k[:, keys], queries, keys)
    shift = tile.scores.amax(2, keepdim=True).clamp_min_(slab.lowest_shift)
    weights = slab.weights(tile, shift)
    total = weights.sum(2, keepdim=True)
    add_product(out, _drop(slab, weights, queries, keys), slab.v[:, keys])

    for keys in later_runs:
        tile = slab.tile(q_block, slab.k[:, keys], queries, keys)
        raised = torch.maximum(shift, tile.scores.amax(2, keepdim=True))
        decay, shift = shift.sub_(raised).exp_(), raised
        weights = slab.weights(tile, shift)
        total = weights.sum(2, keepdim=True).addcmul_(total, decay)
        add_product(out.mul_(decay), _drop(slab, weights, queries, keys), slab.v[:, keys])
    return shift, total


def _drop(slab: Slab, weights: Tensor, queries: slice, keys: slice) -> Tensor:
    kept = slab.kept(queries, keys)
    return weights if kept is None else weights.mul_(kept)
