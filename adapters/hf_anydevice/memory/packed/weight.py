"""A weight that looks expanded, and is expanded only for the operator that reads it.

The model keeps the modules, names and shapes that stock gives it. Whatever writes to such a weight,
compiles it or asks for its address expands it for good.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

from ..._messages import warn_once
from ...ops.schemas import by_name, has_kernel
from ...patching.frames import calling_module

aten = torch.ops.aten
_COMPILER = ("torch._subclasses", "torch._dynamo", "torch._functorch", "torch._inductor")


@dataclasses.dataclass(frozen=True)
class Matrix:
    """How to make one: a layer's, or one expert's."""

    make: Callable[..., Tensor]
    inputs: tuple[Tensor | Matrix, ...]

    def expand(self) -> Tensor:
        return self.make(*(one.expand() if isinstance(one, Matrix) else one for one in self.inputs))

    def to(self, device: torch.device) -> Matrix:
        return Matrix(self.make, tuple(one.to(device) for one in self.inputs))

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in self.inputs)


@dataclasses.dataclass
class _Storage:
    """Shared by a weight and its views. The matrices lie one after another, until `flat` replaces them."""

    matrices: Sequence[Matrix]
    shape: torch.Size
    flat: Tensor | None = None


def packed(
    matrices: Sequence[Matrix], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    layout = torch.empty(shape, dtype=dtype, device="meta")
    return _view_of(_Storage(matrices, layout.shape), layout, device)


def _view_of(storage: _Storage, layout: Tensor, device: torch.device) -> PackedWeight:
    return _wrap(storage, (layout.shape, layout.stride(), layout.storage_offset()), layout.dtype, device)


def _wrap(storage: _Storage, geometry: Any, dtype: torch.dtype, device: torch.device) -> PackedWeight:
    shape, strides, start = geometry
    view: Any = Tensor._make_wrapper_subclass(PackedWeight, shape, strides, start, dtype=dtype, device=device)
    view._shared = storage
    return view


class PackedWeight(Tensor):
    _shared: _Storage
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(_: Any, data: Tensor, requires_grad: bool = True) -> Any:
        """accelerate makes a parameter by calling the type of the old one."""
        return Parameter(data, requires_grad)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if has_kernel(operator, "CompositeImplicitAutograd"):  # these come whole in inference mode
            return operator.decompose(*arguments, **options)
        given = by_name(operator, arguments, options)
        for parameter in operator._schema.arguments:
            if operator is aten.view.dtype or (parameter.alias_info and parameter.alias_info.is_write):
                tree_map_only(cls, cls._unpacked, given[parameter.name])
        shortcut = _view if operator.is_view else _SHORTCUTS.get(operator.name())
        if shortcut and (result := shortcut(operator, given)) is not None:
            return result
        arguments, options = tree_map_only(cls, cls._value, (arguments, options))
        return operator(*arguments, **options)

    @property
    def held_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._shared.matrices) or self.nbytes

    def _value(self) -> Tensor:
        storage, offset = self._shared, int(self.storage_offset())
        if storage.flat is not None or self.device.type == "cpu":  # there a model keeps stock's speed
            return self._unpacked()
        size = storage.shape[-2:].numel()
        last = offset + sum((side - 1) * step for side, step in zip(self.shape, self.stride(), strict=True))
        flat = _joined(storage.matrices[offset // size : max(last, offset) // size + 1])
        return flat.as_strided(self.shape, self.stride(), offset % size)

    def _unpacked(self) -> Tensor:
        storage = self._shared
        if storage.flat is None:
            if self.device.type != "cpu":
                warn_once("packed weights are expanded for good, to be changed, saved or compiled.")
            with torch.inference_mode(False), torch.no_grad():
                storage.flat, storage.matrices = _joined(storage.matrices), ()
        return storage.flat.as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, PackedWeight):
            value = value.detach().contiguous()
            value = value.clone() if value.storage_offset() else value
            value = _view_of(_Storage((), value.shape, value), value, value.device)
        vars(torch._C.TensorBase)["data"].__set__(self, value)
        self._shared = value._shared

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.Size, int]]:
        """The compiler's question. It gets the expanded weight, as it does on stock."""
        if self._shared.flat is None:
            self._unpacked()
        self._flat = self._shared.flat
        return ["_flat"], (self._shared.shape, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], layout: Any, shape: Any, strides: Any) -> Tensor:
        (whole, offset), flat = layout, parts["_flat"]
        return _wrap(_Storage((), whole, flat), (shape, strides, offset), flat.dtype, flat.device)

    def data_ptr(self) -> int:
        return self._unpacked().data_ptr()

    def untyped_storage(self) -> Any:
        # The compiler would take the weight and its inner tensor for views of each other.
        is_traced = calling_module().startswith(_COMPILER)
        return Tensor.untyped_storage(self if is_traced else self._unpacked())

    def tolist(self) -> Any:
        return self._value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._value().numpy(force=force)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._value())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self._value()).__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self._like_self(self.detach().clone())

    def _like_self(self, value: Tensor) -> Tensor:
        return Parameter(value, self.requires_grad) if isinstance(self, Parameter) else value


def _joined(matrices: Sequence[Matrix]) -> Tensor:
    parts = [matrix.expand().reshape(-1) for matrix in matrices]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _is_packed(weight: object) -> bool:
    return isinstance(weight, PackedWeight) and weight._shared.flat is None


def _is_whole(weight: Any) -> bool:
    return _is_packed(weight) and weight.shape == weight._shared.shape and weight.is_contiguous()


def _view(operator: Any, given: dict[str, Any]) -> Any:
    weight, *rest = given.values()
    if not _is_packed(weight) and operator is not aten.detach.default:
        return None
    layout = torch.empty(weight._shared.shape, dtype=weight.dtype, device="meta")
    views = operator(layout.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *rest)
    with torch.inference_mode(weight.is_inference()):
        return tree_map_only(Tensor, lambda view: _view_of(weight._shared, view, weight.device), views)


def _copy(_: Any, given: dict[str, Any]) -> Tensor | None:
    if not _is_whole(weight := given["self"]):
        return None
    dtype, device = given.get("dtype") or weight.dtype, given.get("device") or weight.device
    matrices = [matrix.to(device) for matrix in weight._shared.matrices]
    if dtype != weight.dtype:
        matrices = [Matrix(functools.partial(Tensor.to, dtype=dtype), (matrix,)) for matrix in matrices]
    return packed(matrices, weight.shape, dtype, torch.empty(0, device=device).device)


def _join(operator: Any, given: dict[str, Any]) -> Tensor | None:
    """Loading stacks the experts, and puts their gate and up projections side by side."""
    weights, axis = given["tensors"], given["dim"]
    if not all(map(_is_whole, weights)) or len({(one.dtype, one.device) for one in weights}) > 1:
        return None
    first, each = weights[0], [weight._shared.matrices for weight in weights]
    shape = operator([torch.empty(weight.shape, device="meta") for weight in weights], axis).shape
    if axis == 0 and len(shape) > 2:
        matrices = [matrix for its_own in each for matrix in its_own]
    elif operator is aten.cat.default and (from_end := axis % first.ndim - first.ndim) >= -2:
        matrices = [Matrix(lambda *parts: torch.cat(parts, from_end), row) for row in zip(*each, strict=True)]
    else:
        return None
    return packed(matrices, shape, first.dtype, first.device)


def _chosen_experts(_: Any, given: dict[str, Any]) -> Tensor | None:
    weight, (chosen, *others) = given["self"], given["indices"]
    if others or not _is_packed(weight) or weight.ndim != 3 or chosen.ndim != 1 or chosen.dtype != torch.long:
        return None
    result = torch.empty(len(chosen), *weight.shape[1:], dtype=weight.dtype, device=weight.device)
    for place, expert in enumerate(chosen.tolist()):
        result[place] = aten.select(weight, 0, expert)
    return result


def _product_by_expert(_: Any, given: dict[str, Any]) -> Tensor | None:
    """An expert that gets no token is not expanded."""
    rows, weight, ends, *others = given.values()
    has_options = any(other is not None for other in others)
    if has_options or not _is_packed(weight) or (rows.ndim, weight.ndim) != (2, 3):
        return None
    result, start = rows.new_zeros(len(rows), weight.shape[2]), 0
    for expert, end in enumerate(ends.tolist()):
        if start < end:
            result[start:end] = rows[start:end] @ aten.select(weight, 0, expert)
        start = end
    return result


_SHORTCUTS: dict[str, Callable[[Any, dict[str, Any]], Tensor | None]] = {
    "aten::_to_copy": _copy,
    "aten::clone": _copy,
    "aten::cat": _join,
    "aten::stack": _join,
    "aten::index.Tensor": _chosen_experts,
    "aten::_grouped_mm": _product_by_expert,
    "transformers::grouped_mm_fallback": _product_by_expert,
}
