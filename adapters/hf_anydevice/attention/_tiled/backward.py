"""The backward pass: each tile's weights are computed again, never stored."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _dropout
from .._autocast import without_autocast
from .slab import Inputs, Slab, Workspace


def allocate_gradients(inputs: Inputs, shift: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = inputs.q, inputs.k, inputs.v
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), shift.new_zeros(q.shape[2])


def backward(
    inputs: Inputs, grad_out: Tensor, out: Tensor, shift: Tensor, total: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks."""
    grad_q, grad_k, grad_v, grad_sinks = allocate_gradients(inputs, shift)
    expected = torch.empty_like(shift)
    with without_autocast(inputs.q.device):
        for slab in Workspace(inputs).slabs():
            # Dividing this by the total spares dividing every tile of weights.
            upstream = slab.load("upstream", grad_out).div_(slab.fold(total).clamp_min(1))
            # The mean, under the softmax, of the gradient of a row's weights.
            slab_expected = slab.load("out", out).mul_(upstream).sum(2, keepdim=True)
            if inputs.dropout_p:
                upstream.mul_(_dropout.gain(inputs.dropout_p))
            parts = _slab_gradients(slab, upstream, slab.load("shift", shift), slab_expected)
            for whole, part in zip((grad_q, grad_k, grad_v, expected), (*parts, slab_expected), strict=True):
                slab.store(whole, part)
        if inputs.sinks is not None:
            sink_weights = (inputs.sinks.to(shift.dtype).view(-1, 1) - shift).exp_()
            grad_sinks.sub_(sink_weights.mul_(expected).sum((0, 1, 3)))
    return grad_q, grad_k, grad_v, grad_sinks


def _slab_gradients(
    slab: Slab, upstream: Tensor, shift: Tensor, expected: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q = slab.zeros("grad_q", *slab.q.shape[1:])
    grad_k = slab.zeros("grad_k", *slab.k.shape[1:])
    grad_v = slab.zeros("grad_v", *slab.v.shape[1:])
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
            grad_scores.sub_(expected_block).mul_(weights)
            if kept is not None:
                weights.mul_(kept)
            if tile.tanh is not None:
                grad_scores.addcmul_(grad_scores, tile.tanh.mul_(tile.tanh), value=-1)
            _add_product(grad_v[:, keys], weights.mT, upstream_block)
            _add_product(grad_k[:, keys], grad_scores.mT, q_block)
            _add_product(grad_q_block, grad_scores, k_run)
    if slab.inputs.softcap:
        grad_k.mul_(slab.inputs.softcap)  # the slab's queries were divided by it
    return grad_q.mul_(slab.inputs.scale), grad_k, grad_v


def _add_product(target: Tensor, left: Tensor, right: Tensor) -> None:
    if target.is_cpu:
        target.baddbmm_(left, right)
    else:
        # Not every backend's matmul can write to a strided view.
        target.add_(torch.bmm(left, right))
