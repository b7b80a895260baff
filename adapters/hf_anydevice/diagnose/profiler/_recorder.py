"""Knows what each torch call means for speed, and counts it at the user's line."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter

from ...backends import Backend
from .._sites import Site, here
from ._tallies import MAX_SHAPES, NEAR_STEPS, Place, Tallies
from ._trace import Trace

# From this length on, a score matrix is far larger than the queries, keys and values together.
LONG_SEQUENCE = 1024

_READS_VALUES = ("item", "tolist", "equal", "allclose", "is_nonzero", "__contains__")
_CONVERTS = ("__bool__", "__complex__", "__float__", "__format__", "__index__", "__int__", "__repr__")
# The host must learn the size of the result before it can go on.
_SIZED_BY_VALUES = ("argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive")
_COPIES = ("as_tensor", "asarray", "cpu", "cuda", "tensor", "to", "type", "type_as")
# Each with the position of its weight, or of its second factor.
_PRODUCTS = {
    **dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "conv1d", "conv2d", "conv3d"), 1),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), 1),
    **dict.fromkeys(("addmm", "baddbmm"), 2),
}
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_OUR_ATTENTION = "hf_anydevice.attention"
_MAX_REMEMBERED = 20_000


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any
    seconds: float


Handler = Callable[[Call], None]


def _on_device(value: object) -> TypeGuard[Tensor]:
    # Exact types: a subclass may be a compiler's fake, or give any question a meaning of its own.
    return type(value) in (Tensor, Parameter) and not (value.is_cpu or value.is_meta)  # type: ignore[attr-defined]


def _on_host(value: object) -> TypeGuard[Tensor]:
    return type(value) in (Tensor, Parameter) and value.is_cpu  # type: ignore[attr-defined]


def _is_long(query: Any, key: Any, dim: int) -> bool:
    return _on_device(query) and min(query.shape[dim], key.shape[dim]) >= LONG_SEQUENCE


class Recorder:
    """A step ends at `backward`, or, where there is none, when a weight is used for the second time."""

    def __init__(self, backend: Backend | None, trace: Trace | None) -> None:
        self.tallies = Tallies()
        # In elements. Memory is measured after any result larger than this.
        self.large_result: float = math.inf
        self._backend = backend
        self._trace = trace
        self._used_in_step: set[object] = set()
        self._loss_is_bad: Tensor | None = None
        self._has_weights = self._has_trained = self._has_step_shape = False
        # By a source's id: the source, its version, and the step in which it was last sent to the device.
        self._uploads: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}

    def handlers(self) -> dict[str, Handler]:
        return {
            **dict.fromkeys(_READS_VALUES + _CONVERTS + _SIZED_BY_VALUES, self._sync),
            **dict.fromkeys(("__getitem__", "__setitem__"), self._index),
            **dict.fromkeys(_COPIES, lambda call: self._copy(call, *call.arguments[:1], target=call.result)),
            **dict.fromkeys(_PRODUCTS, self._product),
            **dict.fromkeys(_RECURRENT, self._recurrent),
            **dict.fromkeys(("isnan", "isinf"), self._test_of_loss),
            "backward": self._backward,
            "copy_": lambda call: self._copy(call, *call.arguments[1:2], target=call.result),
            "embedding": lambda call: self._use(call.name, *call.arguments[:2]),
            "multi_head_attention_forward": self._multi_head_attention,
            "repeat_interleave": self._repeat,
            "scaled_dot_product_attention": self._attention,
            "softmax": self._softmax,
            "where": lambda call: self._sync(call) if len(call.arguments) + len(call.options) == 1 else None,
        }

    def note(
        self, topic: str, what: str, seconds: float = 0.0, amount: float = 0, shape: object = None
    ) -> None:
        self.tallies.add(Place(topic, here(), what), seconds, amount, shape)

    def sample(self) -> None:
        self.tallies.add(Place("work", _users_line(), ""))
        self.measure_memory()

    def measure_memory(self) -> None:
        tallies = self.tallies
        if self._backend is None or not tallies.device_calls:  # asking would start the driver
            return
        if tallies.total_bytes is None:
            tallies.total_bytes = self._backend.total_memory(torch.device(self._backend.device_type)) or 0
            self.large_result = tallies.total_bytes / 200 or math.inf
        in_use = self._backend.allocated_memory() or 0
        if self._trace is not None:
            self._trace.level("device memory", in_use)
        peak = max(in_use, self._backend.peak_memory() or 0)
        if peak > tallies.peak_bytes:
            tallies.peak_bytes, tallies.peak_site = peak, here()

    def failed(self, error: RuntimeError) -> None:
        if self._backend is not None and self._backend.is_out_of_memory(error):
            self.note("out of memory", "")

    def falling_back(self, operator: str, handler: Handler | None) -> Handler:
        """A runtime warns of a fallback only once, so later calls of the same function are counted too."""

        def count(call: Call) -> None:
            if any(map(_on_device, (*call.arguments, call.result))):
                self.note("fallback", operator, call.seconds)
            if handler is not None:
                handler(call)

        return count

    def _sync(self, call: Call) -> None:
        if call.arguments and _on_device(tensor := call.arguments[0]):
            what = "loss filter" if tensor is self._loss_is_bad else call.name
            self.note("sync", what, call.seconds, shape=tensor.shape)

    def _test_of_loss(self, call: Call) -> None:
        """Trainer calls `isnan` and `isinf` only to keep a bad loss out of its log."""
        if here().inside.startswith("transformers.trainer:"):
            self._loss_is_bad = call.result

    def _index(self, call: Call) -> None:
        index = call.arguments[1]
        for part in index if type(index) is tuple else (index,):
            if type(part) is Tensor and part.dtype == torch.bool and _on_device(part):
                # Assigning one number through a mask is `masked_fill_`, which needs no size.
                if call.name == "__getitem__" or _on_device(call.arguments[2]):
                    self.note("sync", "mask", call.seconds, shape=part.shape)
                return

    def _repeat(self, call: Call) -> None:
        repeats = call.options.get("repeats", call.arguments[1] if len(call.arguments) > 1 else None)
        if _on_device(repeats) and "output_size" not in call.options:
            self._sync(call)

    def _copy(self, call: Call, source: Any = None, *, target: Any) -> None:
        if source is target:
            return
        if _on_host(target) and _on_device(source):
            self.note("download", call.name, call.seconds, target.nbytes, target.shape)
        elif _on_device(target) and (_on_host(source) or not isinstance(source, Tensor | None)):
            self.tallies.device_calls += 1
            if target.numel() <= 4:
                self.note("tiny upload", call.name, call.seconds, target.nbytes, target.shape)
            if isinstance(source, Tensor) and self._was_just_sent(source):
                self.note("same upload", call.name, call.seconds, target.nbytes, target.shape)
            if target.numel() > self.large_result:
                self.measure_memory()

    def _was_just_sent(self, source: Tensor) -> bool:
        if len(self._uploads) > _MAX_REMEMBERED:
            self._uploads.clear()
        version = 0 if source.is_inference() else source._version
        before = self._uploads.get(id(source))
        self._uploads[id(source)] = weakref.ref(source), version, self.tallies.steps
        if before is None or before[0]() is not source:
            return False
        # Twice in one step is an input that is also the label. Without steps, any repeat counts.
        return before[1] == version and (before[2] < self.tallies.steps or not self.tallies.steps)

    def _product(self, call: Call) -> None:
        at = _PRODUCTS[call.name]
        if len(call.arguments) <= at or type(call.result) is not Tensor:
            return
        data, weight = call.arguments[at - 1 : at + 1]
        if call.name.startswith("conv"):
            work = (data if "transpose" in call.name else call.result).numel() * math.prod(weight.shape[1:])
        else:
            work = call.result.numel() * data.shape[-1]
        self._use(call.name, data, weight)
        self._count_work(call, weight, work)

    def _recurrent(self, call: Call) -> None:
        data = call.arguments[0]
        weights = next(part for part in call.arguments if type(part) is list and type(part[0]) is Parameter)
        self._use(call.name, data, weights[0])
        self._count_work(call, weights[0], math.prod(data.shape[:-1]) * sum(map(Tensor.numel, weights)))

    def _count_work(self, call: Call, weight: Any, multiply_adds: int) -> None:
        if _on_device(weight):
            self.tallies.device_products += 1
            self.tallies.device_multiply_adds += multiply_adds
        elif type(weight) is Parameter and weight.is_cpu and self._backend is not None:
            self.tallies.add(Place("cpu model", _users_line(), ""), call.seconds, multiply_adds)

    def _use(self, name: str, data: Any, weight: Any) -> None:
        key: object
        if type(weight) is Parameter:
            self._has_weights = True
            key = name, id(weight)  # by name too: a tied weight serves twice in one step
        elif self._has_weights or (key := here()).inside:
            return
        is_training = self._has_trained and torch.is_grad_enabled()
        if (key in self._used_in_step and not is_training) or len(self._used_in_step) > _MAX_REMEMBERED:
            self._end_step()
        self._used_in_step.add(key)
        if not self._has_step_shape and _on_device(data):
            self._has_step_shape = True
            shapes = self.tallies.add(Place("shape", _users_line(), "")).shapes
            if len(shapes) < MAX_SHAPES:
                shapes.add(tuple(data.shape))

    def _backward(self, call: Call) -> None:
        self._has_trained = True
        self.measure_memory()
        self._end_step()

    def _end_step(self) -> None:
        self.tallies.steps += 1
        self._used_in_step.clear()
        self._has_step_shape = False
        oldest = self.tallies.steps - NEAR_STEPS
        self._uploads = {key: upload for key, upload in self._uploads.items() if upload[2] >= oldest}
        if self._trace is not None:
            self._trace.mark(f"step {self.tallies.steps} ends")

    def _attention(self, call: Call) -> None:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = dict(zip(names, call.arguments, strict=False)) | call.options
        query, key = given["query"], given["key"]
        if self._backend is None or not _is_long(query, key, dim=-2):
            return
        more = given.get("dropout_p", 0.0), given.get("is_causal", False), given.get("enable_gqa", False)
        if not self._backend.fuses_attention(query, key, given["value"], given.get("attn_mask"), *more):
            self._note_scores(call, "unfused", (*query.shape[:-1], key.shape[-2]))

    def _multi_head_attention(self, call: Call) -> None:
        """The calls inside torch.nn's own attention cannot be seen. Its inputs are (length, batch, width)."""
        query, key, _, width, heads, weight = call.arguments[:6]
        self._use(call.name, query, weight)
        self._count_work(call, weight, 4 * query.numel() * width)
        if self._backend is None or not _is_long(query, key, dim=0):
            return
        batch = query.shape[1] if query.dim() == 3 else 1
        if call.options.get("need_weights", True):
            self._note_scores(call, "weights", (batch, heads, len(query), len(key)))
            return
        like = functools.partial(query.new_empty, dtype=call.result[0].dtype)
        inputs = [like(batch, heads, len(part), width // heads) for part in (query, key, key)]
        inputs[0].requires_grad_(call.result[0].requires_grad)
        self._attention(call._replace(arguments=tuple(inputs), options={}))

    def _softmax(self, call: Call) -> None:
        scores = call.result
        is_square = _on_device(scores) and scores.dim() >= 2 and scores.shape[-1] == scores.shape[-2]
        # Our own attention works on tiles, whose size does not grow with the input.
        if is_square and scores.shape[-1] >= LONG_SEQUENCE and not here().inside.startswith(_OUR_ATTENTION):
            self._note_scores(call, "softmax", scores.shape)

    def _note_scores(self, call: Call, what: str, shape: tuple[int, ...]) -> None:
        tally = self.tallies.add(Place("attention", _users_line(), what), call.seconds, math.prod(shape))
        if math.prod(shape) == tally.largest:
            tally.shapes = {tuple(shape)}


def _users_line() -> Site:
    """Some causes belong to the user's line as a whole, whichever layer of a model shows them."""
    return here()._replace(inside="")
