"""For a call that has several right answers, these functions extract what all of them have in common.

Each takes the outputs and the call's arguments. They use torch alone, because their source is copied into
the script that shows a fault.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

Essence = Callable[[list[Any], dict[str, Any]], list[Any]]


def as_given(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    """A gradient that was not asked for may be anything."""
    mask = given.get("output_mask", given.get("grad_input_mask", []))
    return [output for output, asked in zip(outputs, [*mask, *[True] * len(outputs)], strict=False) if asked]


def first_output(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    """The other outputs are saved for the backward pass, and differ between devices."""
    return outputs[:1]


def normalized(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    """The statistics for the backward kernel may have any shape."""
    return [outputs[0], *(part.flatten() for part in outputs[1:])]


def number(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    """To Python, 1 is as good as True."""
    return [outputs[0].long() if outputs[0].dtype == torch.bool else outputs[0]]


def picked(source: torch.Tensor, dim: int, places: torch.Tensor) -> list[Any]:
    """Which places exist, and what is there. Equal values may be picked in any order."""
    places = places.unsqueeze(dim) if places.dim() < source.dim() else places
    inside = places.clamp(0, source.shape[dim] - 1 if source.dim() else 0)
    return [inside == places, source.gather(dim, inside)]


def selection(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    if given["dim"] is None:
        return picked(given["self"].flatten(), 0, outputs[-1].flatten())
    return outputs[:-1] + picked(given["self"], given["dim"], outputs[-1])


def ordering(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    (values, places), dim = outputs, given["dim"]
    if given.get("stable") or not values.dim() or not values.numel():
        return outputs
    if not given.get("sorted", True):
        values, order = values.sort(dim)
        places = places.gather(dim, order)
    return [values, *picked(given["self"], dim, places), places.sort(dim)[0].diff(dim=dim) > 0]


def pooling(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    sides = len(given.get("output_size") or given["kernel_size"])
    return [outputs[0], *picked(given["self"].flatten(-sides), -1, outputs[1].flatten(-sides))]


def singular_values(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    left, values, right = outputs
    if not given["compute_uv"]:
        return [values]
    rank = values.shape[-1]
    return [values, left[..., :rank] * values.unsqueeze(-2) @ right[..., :rank, :]]


def eigenvalues(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    values, vectors = outputs
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH] if given["compute_v"] else [values]


def triangle(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    rotation, upper = outputs
    return [upper.mH @ upper] + ([] if given["mode"] == "r" else [rotation @ upper])


def summed_over_batches(outputs: list[Any], given: dict[str, Any]) -> list[Any]:
    """Autograd sums over the batches if the kernel has not."""
    return [outputs[0].sum_to_size(given["x1"].shape)]


_BY_NAME: dict[str, Essence] = {
    r"argm(ax|in)|(max|min|mode|kthvalue|(nan)?median|cumm(ax|in))": selection,
    r"native_(layer|group)_norm": normalized,
    r"_local_scalar_dense": number,
    r"sort|topk": ordering,
    r"max_pool[23]d_with_indices|adaptive_max_pool[23]d": pooling,
    r"_linalg_svd": singular_values,
    r"_linalg_eigh": eigenvalues,
    r"linalg_qr": triangle,
    r"_cdist_backward": summed_over_batches,
    r"_ctc_loss|_embedding_bag(_forward_only)?|log_sigmoid_forward|nll_loss(2d)?_forward|_linalg_det"
    r"|_linalg_solve_ex|multilabel_margin_loss_forward|_native_batch_norm_legit.*|_batch_norm_.*_update"
    r"|_weight_norm_interface|_unique2?|unique_.*": first_output,
}
# Their answer depends on a choice that is the device's to make, or on memory outside their arguments.
NOT_COMPARABLE = re.compile(
    r"linalg_(eig|eigvals|lu|lu_factor_ex|ldl_factor_ex|lstsq)|_linalg_eigvals|geqrf|as_strided_.*"
    r"|_convert_weight_to_int4pack|_weight_int4pack_mm|_embedding_bag_.*backward|batch_norm_backward"
)


def essence_for(name: str, given: dict[str, Any]) -> Essence:
    found = next((essence for pattern, essence in _BY_NAME.items() if re.fullmatch(pattern, name)), as_given)
    return as_given if found is selection and "dim" not in given else found
