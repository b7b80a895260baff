"""Layers whose weights are packed. Each is the model's own layer, under a subclass that computes differently.

Code that asks such a layer for its weight might write to it, so the layer then becomes a plain one again.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, Parameter

from ..._messages import warn_once
from .matrix import Matrix

SUFFIX = "_packed"


class Packed(Module):
    """A layer of no kind that we know, such as a router. Its weights are expanded for each call."""

    plain_class: type[Module]
    packed_names: tuple[str, ...]

    def matrix(self, name: str) -> Matrix:
        return getattr(self, name + SUFFIX)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        for name in self.packed_names:
            if self.matrix(name).expanded is not None:  # by a layer that is tied to this one
                unpack(self)
                return type(self).forward(self, *arguments, **options)
            if self.training and torch.is_grad_enabled() and self.matrix(name).sample.requires_grad:
                warn_once(
                    "packed weights get no gradients. Train an adapter such as LoRA, or call "
                    "`model.dequantize()` before you make the optimizer."
                )
        return self.compute(*arguments, **options)

    def compute(self, *arguments: Any, **options: Any) -> Any:
        return self.plain_class.forward(self._plain_copy(), *arguments, **options)

    def _plain_copy(self) -> Module:
        plain = _shallow_copy(self)
        _make_plain(plain, {name: Parameter(self.matrix(name).values(), False) for name in self.packed_names})
        return plain

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("packed_names", ()) and self._parameters[name] is None:
            warn_once(
                "some packed weights are expanded for good, because other code reads or changes them. "
                "They now take their full size in memory."
            )
            unpack(self)
            return getattr(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("packed_names", ()):
            unpack(self)
        Module.__setattr__(self, name, value)

    def __reduce_ex__(self, _: Any) -> Any:
        """A pickle holds the plain layer, so that it loads without this package."""
        plain = self._plain_copy()
        for name in self.packed_names:
            plain.get_parameter(name).requires_grad_(self.matrix(name).sample.requires_grad)
        return copyreg._reconstructor, (self.plain_class, object, None), plain.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Packed:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin


class PackedLinear(Packed):
    def compute(self, input: Tensor) -> Tensor:
        result = self.matrix("weight").linear(input)
        return result if self.bias is None else result + self.bias.to(result.dtype)


class PackedEmbedding(Packed):
    def compute(self, input: Tensor) -> Tensor:
        result = self.matrix("weight").look_up(input)
        # Gemma's and Bart's embeddings have a scale.
        if (scale := getattr(self, "embed_scale", None)) is None:
            return result
        return result * (scale.to(result.dtype) if isinstance(scale, Tensor) else scale)


class LowRank(NamedTuple):
    """An adapter on one parameter of a layer of experts, which adds `left @ right * scale` to it."""

    layer: Module
    name: str
    left: Tensor
    right: Tensor
    scale: float


_adapters: ContextVar[tuple[LowRank, ...]] = ContextVar("adapters", default=())


@contextlib.contextmanager
def adapted(adapters: list[LowRank]) -> Iterator[None]:
    token = _adapters.set((*_adapters.get(), *adapters))
    try:
        yield
    finally:
        _adapters.reset(token)


class PackedExperts(Packed):
    """The activation and the layout are read from the attributes that transformers gives such a layer."""

    def compute(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # The counts are needed on the host, so this is the one wait for the device.
        experts, order = top_k_index.flatten().cpu().sort(stable=True)
        counts = experts.bincount(minlength=self.num_experts).tolist()
        experts, order, back = (one.to(hidden_states.device) for one in (experts, order, order.argsort()))

        def project(name: str, inputs: Tensor) -> Tensor:
            result = self.matrix(name).linear_by_expert(inputs, counts)
            for adapter in _adapters.get():
                if adapter.layer is self and adapter.name == name:
                    result = result + self._update(adapter, inputs, counts)
            return (
                result + getattr(self, f"{name}_bias")[experts].to(result.dtype) if self.has_bias else result
            )

        inner = project(
            "gate_up_proj" if self.has_gate else "up_proj", hidden_states[order // top_k_index.shape[-1]]
        )
        result = project("down_proj", self._apply_gate(inner) if self.has_gate else self.act_fn(inner))
        if self.has_post_expert_norm:
            result = self._apply_post_expert_norm(result, experts)
        weighted = result[back].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(-2).to(hidden_states.dtype)

    def _update(self, adapter: LowRank, inputs: Tensor, counts: list[int]) -> Tensor:
        first, second = (
            (adapter.left, adapter.right) if self.is_transposed else (adapter.right.mT, adapter.left.mT)
        )
        each = zip(inputs.split(counts), first.unbind(), second.unbind(), strict=True)
        return torch.cat([share @ down @ up for share, down, up in each if len(share)]) * adapter.scale


def pack(layer: Module, matrices: Mapping[str, Matrix], is_borrowed: bool = False) -> None:
    """Replaces these parameters. A tied layer borrows its matrix, which is then moved and saved only once."""
    for name, matrix in matrices.items():
        layer._parameters[name] = None  # which keeps its place: peft numbers its adapters by this order
        (vars(layer) if is_borrowed else layer._modules)[name + SUFFIX] = matrix
    vars(layer)["packed_names"] = tuple(matrices)
    layer.__class__ = _subclass(_kind(layer, matrices), type(layer))  # type: ignore[arg-type]


def unpack(layer: Packed) -> None:
    _make_plain(layer, {name: layer.matrix(name).expand_for_good() for name in layer.packed_names})


def packed_layers(model: Module) -> list[Packed]:
    return [layer for layer in model.modules() if isinstance(layer, Packed)]


@contextlib.contextmanager
def lending(layers: list[Packed], make: Callable[[Matrix], Parameter] = Matrix.placeholder) -> Iterator[None]:
    """For code that is known only to look at weights: it finds these, and the layers stay packed."""
    make = functools.cache(make)  # tied layers get the same one
    lent = [
        (layer, name) for layer in layers for name in layer.packed_names if layer._parameters[name] is None
    ]
    try:
        for layer, name in lent:
            layer._parameters[name] = weight = make(layer.matrix(name))
            vars(weight)["_is_hf_initialized"] = True
        yield
    finally:
        for layer, name in lent:
            if isinstance(layer, Packed):
                layer._parameters[name] = None


def _kind(layer: Module, matrices: Mapping[str, Matrix]) -> type[Packed]:
    name, forward = type(layer).__name__, type(layer).forward
    if matrices.keys() == {"weight"}:
        is_conv1d = name == "Conv1D" and matrices["weight"].is_transposed
        if forward is Linear.forward or name == "FalconLinear" or is_conv1d:
            return PackedLinear
        is_scaled = name.endswith("ScaledWordEmbedding") and len(layer._parameters) == 1
        if (forward is Embedding.forward or is_scaled) and layer.max_norm is None:
            return PackedEmbedding
    if hasattr(layer, "has_gate") and hasattr(layer, "_apply_gate"):
        is_whole = matrices.keys() == {"gate_up_proj" if layer.has_gate else "up_proj", "down_proj"}
        if is_whole and all(matrix.is_transposed == layer.is_transposed for matrix in matrices.values()):
            return PackedExperts
    return Packed


@functools.cache
def _subclass(kind: type[Packed], plain_class: type[Module]) -> Any:
    return type(f"Packed{plain_class.__name__}", (kind, plain_class), {"plain_class": plain_class})


def _shallow_copy(layer: Packed) -> Packed:
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _parameters=dict(layer._parameters), _modules=dict(layer._modules))
    return twin


def _make_plain(layer: Packed, weights: Mapping[str, Parameter]) -> None:
    plain_class = layer.plain_class
    for name in vars(layer).pop("packed_names"):
        vars(layer).pop(name + SUFFIX, None)
        layer._modules.pop(name + SUFFIX, None)
    layer._parameters.update(weights)
    layer.__class__ = plain_class  # type: ignore[assignment]
    if "_old_forward" in vars(layer):  # accelerate's hook holds the method that it wrapped
        vars(layer)["_old_forward"] = plain_class.forward.__get__(layer)
