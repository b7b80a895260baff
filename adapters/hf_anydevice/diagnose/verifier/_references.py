"""What the CPU computes in place of an operator that only devices have, or that they read differently.

Each takes the call's arguments by name, and gives the leading outputs; the others serve only a backward
kernel. They use torch alone, because their source is copied into the script that shows a fault.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


def attention_weights(given: dict[str, Any]) -> Iterator[tuple[slice, torch.Tensor]]:
    """For some queries at a time, so that no whole score matrix is built."""
    query, key = given["query"], for_each_head(given, "key")
    mask = given.get("attn_mask", given.get("attn_bias"))
    for start in range(0, query.shape[-2], 128):
        rows = slice(start, start + 128)
        scores = query[..., rows, :] @ key.mT * attention_scale(given)
        if given["is_causal"]:
            hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(start + 1)
            scores = scores.masked_fill(hidden, -torch.inf)
        if mask is not None:
            part = mask.expand(*mask.shape[:-2], query.shape[-2], key.shape[-2])[..., rows, :]
            scores = scores.masked_fill(~part, -torch.inf) if part.dtype == torch.bool else scores + part
        yield rows, scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def attention_scale(given: dict[str, Any]) -> float:
    return given["query"].shape[-1] ** -0.5 if given["scale"] is None else given["scale"]


def for_each_head(given: dict[str, Any], name: str) -> torch.Tensor:
    query, tensor = given["query"], given[name]
    group = query.shape[-3] // tensor.shape[-3] if min(query.dim(), tensor.dim()) > 2 else 1
    return tensor.repeat_interleave(group, -3) if group > 1 else tensor


def attention(given: dict[str, Any]) -> Any:
    value = for_each_head(given, "value")
    return torch.cat([weights @ value for _, weights in attention_weights(given)], -2)


def attention_backward(given: dict[str, Any]) -> Any:
    query, key, value = given["query"], for_each_head(given, "key"), for_each_head(given, "value")
    grad = given["grad_out" if "grad_out" in given else "grad_out_"]
    grads = [torch.zeros_like(tensor) for tensor in (query, key, value)]
    for rows, weights in attention_weights(given):
        of_weights = grad[..., rows, :] @ value.mT
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        grads[0][..., rows, :] = of_scores @ key * attention_scale(given)
        grads[1] += of_scores.mT @ query[..., rows, :] * attention_scale(given)
        grads[2] += weights.mT @ grad[..., rows, :]
    return grads[0], *(part.unflatten(-3, (given["key"].shape[-3], -1)).sum(-3) for part in grads[1:])


def linear_backward(given: dict[str, Any]) -> Any:
    inputs, grad, weight = given["self"], given["grad_output"], given["weight"]
    rows = grad.reshape(-1, len(weight))
    return grad @ weight, rows.T @ inputs.reshape(len(rows), -1), rows.sum(0)


def max_pool_backward(given: dict[str, Any]) -> Any:
    grad, *pooling = given.values()
    _, places = torch.ops.aten.max_pool2d_with_indices(*pooling)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, *pooling, places)


def batch_norm(given: dict[str, Any]) -> Any:
    return torch.ops.aten.native_batch_norm(*given.values())[0]


def batch_norm_backward(given: dict[str, Any]) -> Any:
    """Some devices save the variance where the CPU saves its inverse root, so both are found afresh."""
    inputs, eps = given["input"], given["eps" if "eps" in given else "epsilon"]
    variance, mean = torch.var_mean(inputs.transpose(0, 1).flatten(1).double(), 1, correction=0)
    dtype = inputs.dtype if given["weight"] is None else given["weight"].dtype
    return torch.ops.aten.native_batch_norm_backward(
        given.get("grad_out", given.get("grad_output")),
        *(given[name] for name in ("input", "weight", "running_mean", "running_var")),
        *(mean.to(dtype), (variance + eps).rsqrt().to(dtype), given.get("train", True), eps),
        given.get("output_mask", [True] * 3),
    )


def rms_norm(given: dict[str, Any]) -> Any:
    inputs, dims = given["input"], list(range(-len(given["normalized_shape"]), 0))
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    normal = inputs * (inputs.square().mean(dims, keepdim=True) + eps).rsqrt()
    return normal if given["weight"] is None else normal * given["weight"]


def rms_norm_backward(given: dict[str, Any]) -> Any:
    inputs, grad, shape = given["input"], given["grad_out"], given["normalized_shape"]
    scale = given["rstd"].reshape(*inputs.shape[: -len(shape)], *[1] * len(shape))
    normal, weighted = inputs * scale, grad if given["weight"] is None else grad * given["weight"]
    along = (weighted * normal).mean(list(range(-len(shape), 0)), keepdim=True)
    return (weighted - normal * along) * scale, (grad * normal).sum_to_size(shape)


def log_sigmoid_backward(given: dict[str, Any]) -> Any:
    """Only the CPU fills its buffer."""
    return given["grad_output"] * torch.sigmoid(-given["self"])


def softmax_to_float(given: dict[str, Any]) -> Any:
    return given["self"].softmax(given["dim"], torch.promote_types(given["self"].dtype, torch.float32))


def log_softmax_to_float(given: dict[str, Any]) -> Any:
    return given["self"].log_softmax(given["dim"], torch.promote_types(given["self"].dtype, torch.float32))


class Reference(NamedTuple):
    compute: Callable[[dict[str, Any]], Any]
    # What to name in HF_ANYDEVICE_ON_CPU, where the CPU could not take the call itself.
    within: str


_BY_NAME = {
    r"_?scaled_dot_product_.*_backward": Reference(attention_backward, "scaled_dot_product_attention"),
    r"_?scaled_dot_product_.*": Reference(attention, "scaled_dot_product_attention"),
    r"linear_backward": Reference(linear_backward, "linear"),
    r"max_pool2d_backward": Reference(max_pool_backward, "max_pool2d"),
    r"(native|miopen|cudnn)_batch_norm": Reference(batch_norm, "batch_norm"),
    r"(native|miopen|cudnn)_batch_norm_backward": Reference(batch_norm_backward, "batch_norm"),
    r"_fused_rms_norm": Reference(rms_norm, "rms_norm"),
    r"_fused_rms_norm_backward": Reference(rms_norm_backward, "rms_norm"),
    r"log_sigmoid_backward": Reference(log_sigmoid_backward, "log_sigmoid"),
}
_HALF_TO_FLOAT = {
    "_softmax": Reference(softmax_to_float, "softmax"),
    "_log_softmax": Reference(log_softmax_to_float, "log_softmax"),
}


def reference_for(name: str, given: dict[str, Any]) -> Reference | None:
    if given.get("half_to_float"):
        return _HALF_TO_FLOAT.get(name)
    return next((found for pattern, found in _BY_NAME.items() if re.fullmatch(pattern, name)), None)
