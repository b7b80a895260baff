"""Autograd beyond one backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._trial import Trial, Values, step


def _directions(like: Tensor, *count: int) -> Tensor:
    return torch.randn(*count, *like.shape, generator=torch.Generator().manual_seed(2)).to(like.device)


def _needs_math_kernel(program: Callable[[Trial], Values]) -> Callable[[Trial], Values]:
    """A card's fused kernels cannot do these things, so its users turn them off."""

    @functools.wraps(program)
    def run(trial: Trial) -> Values:
        with sdpa_kernel(SDPBackend.MATH) if trial.device.type == "cuda" else contextlib.nullcontext():
            return program(trial)

    return run


@_needs_math_kernel
def gradient_penalty(trial: Trial) -> Values:
    logits_at, point = trial.of_embeddings()
    score = logits_at(point.requires_grad_()).sin().sum()
    [slope] = torch.autograd.grad(score, point, create_graph=True)
    return {"gradient": torch.autograd.grad(score + slope.square().sum(), point)[0]}


@_needs_math_kernel
def hessian_product(trial: Trial) -> Values:
    logits_at, point = trial.of_embeddings()
    _, product = torch.autograd.functional.hvp(lambda at: logits_at(at).sum(), point, _directions(point))
    return {"product": product}


@_needs_math_kernel
def forward_mode(trial: Trial) -> Values:
    logits_at, point = trial.of_embeddings()
    with forward_ad.dual_level():
        logits, tangent = forward_ad.unpack_dual(logits_at(forward_ad.make_dual(point, _directions(point))))
    return {"logits": logits, "tangent": tangent}


def batched_gradients(trial: Trial) -> Values:
    logits_at, point = trial.of_embeddings()
    logits = logits_at(point.requires_grad_())
    return {"gradients": torch.autograd.grad(logits, point, _directions(logits, 2), is_grads_batched=True)[0]}


def backward_twice(trial: Trial) -> Values:
    logits_at, point = trial.of_embeddings()
    logits = logits_at(point.requires_grad_())
    [first] = torch.autograd.grad(logits[..., 0].sum(), point, retain_graph=True)
    return {"first": first, "second": torch.autograd.grad(logits[..., 1].sum(), point)[0]}


@_needs_math_kernel
def output_in_place(trial: Trial) -> Values:
    model = trial.model()
    for layer in model.layers:
        layer.adds_in_place = True
    return step(model, trial.batch())


def per_sample_gradients(trial: Trial) -> Values:
    model, inputs = trial.model(), trial.positioned_batch()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    # transformers reads a padding mask's values, so stock cannot map over it: all rows share the first's.
    shared = {"attention_mask": inputs.pop("attention_mask")[:1]} if trial.case.is_padded else {}

    def loss(weights: dict[str, Tensor], sample: dict[str, Tensor]) -> Tensor:
        one_row = {name: tensor[None] for name, tensor in sample.items()}
        return torch.func.functional_call(model, weights, (), one_row | shared)[0].sin().mean()

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, inputs)
    return {"gradients": list(per_sample.values())}


@_needs_math_kernel
def functional_jvp(trial: Trial) -> Values:
    logits_at, point = trial.of_embeddings()
    return {"tangent": torch.func.jvp(logits_at, (point,), (_directions(point),))[1]}
