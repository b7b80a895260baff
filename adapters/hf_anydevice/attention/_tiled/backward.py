"""The backward pass: each tile's weights are computed again, never stored."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ops.autocast import without_autocast
from .. import _dropout
from .slab import Inputs, Slab, Workspace, add_product, divisor


def allocate_gradients(inputs: Inputs, shift: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = inputs.q, inputs.k, inputs.v
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), shift.new_zeros(q.shape[2])


def backward(
    inputs: Inputs, grad_out: Tensor, out: Tensor, shift: Tensor, total: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks."""
    grad_q, grad_k, grad_v, grad_sinks = allocate_gradients(inputs, shift)
    expected = torch.empty_like(shift)
    workspace = Workspace(inputs)
    # The output has been rounded to half precision, so where a tile holds whole rows it is better not used.
    in_tiles = out.dtype != workspace.dtype and all(len(runs) == 1 for _, runs in workspace.plan.blocks)
    with without_autocast(inputs.q.device):
        for slab in workspace.slabs():
            # Dividing this by the total spares dividing every tile of weights.
            shares = divisor(slab.fold(total)).reciprocal_()
            upstream = slab.load_times("upstream", grad_out, shares)
            # The mean, under the softmax, of the gradient of a row's weights.
            if in_tiles:
                means = shares.new_zeros(shares.shape)
            else:
                means = slab.load_times("out", out, upstream).sum(2, keepdim=True)
            if inputs.dropout_p:
                upstream.mul_(_dropout.gain(inputs.dropout_p))
            parts = [
                slab.zeros("grad_q", grad_q),
                slab.key_zeros("grad_k", grad_k),
                slab.key_zeros("grad_v", grad_v),
            ]
            _add_gradients(
                slab, parts, upstream, slab.load("shift", shift), means, shares if in_tiles else None
            )
            for whole, part in zip((grad_q, grad_k, grad_v, expected), (*parts, means), strict=True):
                slab.store(whole, part)
        if inputs.sinks is not None:
            sink_weights = (inputs.sinks.to(shift.dtype).view(-1, 1) - shift).exp_()
            grad_sinks.sub_(sink_weights.mul_(expected).sum((0, 1, 3)))
    return grad_q, grad_k, grad_v, grad_sinks


def _add_gradients(
    slab: Slab, parts: list[Tensor], upstream: Tensor, shift: Tensor, expected: Tensor, shares: Tensor | None
) -> None:
    """Given `shares`, this also fills `expected` in from the tiles."""
    grad_q, grad_k, grad_v = parts
    for queries, key_runs in slab.workspace.plan.blocks:
        rows = slab.rows(queries)
        q_block, upstream_block, grad_q_block = slab.q[:, rows], upstream[:, rows], grad_q[:, rows]
        shift_block, expected_block = shift[:, rows], expected[:, rows]
        for keys in key_runs:
            k_run = slab.k[:, keys]
            tile = slab.tile(q_block, k_run, queries, keys)
            weights = slab.weights(tile, shift_block)
            grad_scores = slab.workspace.tile("grad_scores", weights.shape)
            torch.bmm(upstream_block, slab.v[:, keys].mT, out=grad_scores)
            kept = slab.kept(queries, keys)
            if kept is not None:
                grad_scores.mul_(kept)
            if shares is None:
                grad_scores.sub_(expected_block).mul_(weights)
            else:
                expected_block.copy_(grad_scores.mul_(weights).sum(2, keepdim=True).mul_(shares[:, rows]))
                grad_scores.addcmul_(weights, expected_block, value=-1)
            if kept is not None:
                weights.mul_(kept)
            if tile.tanh is not None:
                grad_scores.addcmul_(grad_scores, tile.tanh.mul_(tile.tanh), value=-1)
            add_product(grad_v[:, keys], weights.mT, upstream_block)
            # The slab's queries were divided by the softcap.
            add_product(grad_k[:, keys], grad_scores.mT, q_block, slab.inputs.softcap or 1.0)
            add_product(grad_q_block, grad_scores, k_run, slab.inputs.scale)
