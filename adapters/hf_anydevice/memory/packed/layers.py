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
from .bands import are_few
from .matrix import Matrix
from .product import linear

SUFFIX = "_packed"


class Packed(Module):
    """A layer of no kind that we know, such as a router. Its weights are expanded for each call."""

    plain_class: type[Module]
    packed_names: tuple[str, ...]

    def matrix(self, name: str) -> Matrix:
        """`getattr` would take two calls of Python, for each layer and token."""
        matrix: Any = self._modules.get(name + SUFFIX)
        return getattr(self, name + SUFFIX) if matrix is None else matrix

    def forward(self, *arguments: Any, **options: Any) -> Any:
        for name in self.packed_names:
            if self.matrix(name)._parameters["expanded"] is not None:  # by a layer that is tied to this one
                unpack(self)
                return type(self).forward(self, *arguments, **options)
            if self.training and torch.is_grad_enabled() and self.matrix(name).sample.requires_grad:
                warn_once(
                    "packed weights get no gradients. Train an adapter such as LoRA, or call "
                    "`model.dequantize()` before you make the optimizer."
                )
        return self.compute(*arguments, **options)

    def compute(self, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self.plain_class.forward(self._plain_copy(), *arguments, **options)
        # The compiler cannot copy a layer, and the graph that it makes never sees this one change.
        for name in self.packed_names:
            self._parameters[name] = self.matrix(name).values()  # type: ignore[assignment]
        try:
            return self.plain_class.forward(self, *arguments, **options)
        finally:
            for name in self.packed_names:
                self._parameters[name] = None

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
        # Decoding is bound by Python, so this spares it the calls of `self.bias` and of `Module.__call__`.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return self.matrix("weight").forward(linear, input, bias)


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
    for adapter in adapters:
        vars(adapter.layer)["was_adapted"] = True
    token = _adapters.set((*_adapters.get(), *adapters))
    try:
        yield
    finally:
        _adapters.reset(token)


class PackedExperts(Packed):
    """The activation and the layout are read from the attributes that transformers gives such a layer."""

    was_adapted = False

    def compute(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = chosen = top_k_index.flatten().long()
        if are_few(experts.shape[0], self.num_experts):
            inputs, back = hidden_states[:, None].expand(-1, top_k_index.shape[-1], -1).flatten(0, 1), None
        else:  # each expert takes all its inputs at once, and to count them is the one wait for the device
            chosen, order = experts.cpu().sort(stable=True)
            experts, order, back = (one.to(hidden_states.device) for one in (chosen, order, order.argsort()))
            inputs = hidden_states[order // top_k_index.shape[-1]]

        def project(name: str, inputs: Tensor) -> Tensor:
            bias = getattr(self, f"{name}_bias") if self.has_bias else None
            result = self.matrix(name).forward(linear, inputs, bias, chosen)
            # The compiler cannot follow a context variable.
            for adapter in _adapters.get() if self.was_adapted else ():
                if adapter.layer is self and adapter.name == name:
                    result = result + self._update(adapter, inputs, chosen, is_sorted=back is not None)
            return result

        inner = project("gate_up_proj" if self.has_gate else "up_proj", inputs)
        result = project("down_proj", self._apply_gate(inner) if self.has_gate else self.act_fn(inner))
        if self.has_post_expert_norm:
            result = self._apply_post_expert_norm(result, experts)
        by_token = (result if back is None else result[back]).unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)

    def _update(self, adapter: LowRank, inputs: Tensor, experts: Tensor, is_sorted: bool) -> Tensor:
        first, second = (
            (adapter.left, adapter.right) if self.is_transposed else (adapter.right.mT, adapter.left.mT)
        )
        if not is_sorted:
            return (inputs[:, None] @ first[experts] @ second[experts])[:, 0] * adapter.scale
        counts = experts.bincount(minlength=self.num_experts).tolist()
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
    vars(layer).pop("was_adapted", None)
    layer._parameters.update(weights)
    layer.__class__ = plain_class  # type: ignore[assignment]
    if "_old_forward" in vars(layer):  # accelerate's hook holds the method that it wrapped
        vars(layer)["_old_forward"] = plain_class.forward.__get__(layer)
