"""Sees every model's forward, and keeps packed samples from meeting in it.

The outermost model reads the marks, since many heads do not pass them on. Its *body*, the model within that
mixes tokens, then runs once under a mask if it is plain, and otherwise once for each length of sample. The
head and its loss get the packed rows either way.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...patching import Original, Patcher
from . import _flash_loading
from ._apart import can_split, refusal, run_apart
from ._packed_inputs import BOUNDARY_ARGUMENTS, Marks, Packing, find_packing, read_marks, tokens_of
from ._plain_models import FLASH_READS_POSITIONS, NOT_FROM_ZERO, PLAIN_MODULES

Applies = Callable[[Any, torch.device], bool]
Arguments = dict[str, Any]
_MASKED = ("sdpa", "eager", "anydevice")
_OWN_MARKS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")


class _Scope(NamedTuple):
    """What the models further out have found."""

    # The marks have been read. Position ids that a stock model makes on the way in are not the user's.
    is_decided: bool = False
    # Samples that wait for a body, and a list to which each body that takes them adds itself.
    packing: Packing | None = None
    takers: list[Any] | None = None
    # While a plain body runs: each token's span (B, L), and outside compiled graphs their lengths.
    numbers: Tensor | None = None
    lengths: list[int] | None = None


class _Running(threading.local):
    def __init__(self) -> None:
        self.scope = _Scope()


running = _Running()


class _Forward(NamedTuple):
    """What one class's `forward` takes."""

    named: frozenset[str]
    takes_any: bool
    is_stock: bool


def keep_samples_apart(modeling_utils: Any, patch: Patcher, applies: Applies, masks: tuple[str, ...]) -> None:
    """`masks` names the attention implementations whose masks are to separate the samples."""
    base = modeling_utils.PreTrainedModel
    previous = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        (previous.__get__(None, cls) if previous else super(base, cls).__init_subclass__)(**options)
        _guard(cls, base, patch, applies)

    patch.set(base, "__init_subclass__", classmethod(__init_subclass__))
    for cls in set(_subclasses(base)):
        _guard(cls, base, patch, applies)
    if hasattr(modeling_utils, "AttentionInterface"):
        _separate_in_masks(patch, masks)


def _subclasses(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)


def _guard(cls: type, base: type, patch: Patcher, applies: Applies) -> None:
    if not inspect.isfunction(vars(cls).get("forward")):
        return
    parameters = list(inspect.signature(vars(cls)["forward"]).parameters.values())[1:]
    positional = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
    named = frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    if "input_ids" not in named and "inputs_embeds" not in named:
        return
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    signature = _Forward(named, takes_any, is_stock=cls.__module__.startswith("transformers."))

    # Not `__call__`: PEFT calls `forward` itself, and accelerate moves the inputs between the two.
    @patch.around(cls, "forward")
    def _(original: Original, model: Any, /, *values: Any, **options: Any) -> Any:
        arguments = {**dict(zip(positional, values, strict=False)), **options}
        tokens = tokens_of(arguments)
        if (
            tokens is None
            or tokens.shape[1] < 2
            or len(arguments) != len(values) + len(options)
            or not applies(model, tokens.device)
            or (running.scope.is_decided and running.scope.packing is None)
            or _is_being_exported()
        ):
            return original(model, *values, **options)
        return _Call(original, model, signature, base).run(arguments, tokens, values, options)


class _Call:
    def __init__(self, forward: Original, model: Any, signature: _Forward, base: type) -> None:
        self.forward, self.model, self.signature, self.base = forward, model, signature, base

    def run(self, arguments: Arguments, tokens: Tensor, values: tuple[Any, ...], options: Arguments) -> Any:
        outer, is_stock = running.scope, self.signature.is_stock
        marks = None if outer.is_decided else read_marks(arguments)
        if marks is None and outer.packing is not None:
            if tokens.shape[:2] == outer.packing.shape:
                return self._run_packed(arguments, outer.packing, outer.takers or [])
        elif marks is not None and torch.compiler.is_compiling() and not _uses_flash(self.model):
            if is_stock or not self._has_inner_model():
                return self._run_in_graph(arguments, marks)
        elif marks is not None and (packing := _outside_graph(find_packing)(marks)) is not None:
            takers = [self.model]
            output = self._run_packed(arguments, packing, takers)
            # Other code may have unpacked the samples itself.
            if is_stock and len(takers) == 1:
                raise ValueError(refusal(self.model, "no model within it is called with these tokens"))
            return output
        return self._within(_Scope(is_decided=is_stock), options, values)

    def _run_packed(self, arguments: Arguments, packing: Packing, takers: list[Any]) -> Any:
        named, takes_any, is_stock = self.signature
        if any(arguments.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds")):
            raise ValueError(refusal(self.model, "nothing says which outputs belong to which input"))
        if is_stock:
            # Many models refuse the marks, or take position ids only to warn that they ignore them.
            unwanted = BOUNDARY_ARGUMENTS + (() if "position_ids" in named else ("position_ids",))
            arguments = {name: value for name, value in arguments.items() if name not in unwanted}
        is_head = "labels" in named or not is_stock or not can_split(arguments, packing)
        if is_head and self._has_inner_model():
            return self._within(_Scope(is_stock, packing, takers), arguments)

        takers.append(self.model)
        if not is_stock and any(arguments.get(name) is not None for name in named.intersection(_OWN_MARKS)):
            return self._within(_Scope(is_decided=True), arguments)  # it was written for packed rows
        device = _device_of(arguments)
        has_positions = packing.position_ids is not None
        if (
            packing.position_ids is not None
            and "position_ids" in named
            and arguments.get("position_ids") is None
        ):
            arguments = {**arguments, "position_ids": packing.position_ids.to(device)}
        mask = arguments.get("attention_mask")
        is_padding_mask = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        if packing.holes is None and is_padding_mask and _is_plain(self.model, has_positions):
            return self._run_in_one_pass({**arguments, "attention_mask": None}, packing, device)
        return _outside_graph(run_apart)(
            lambda sample: self._within(_Scope(is_decided=True), sample),
            self.model,
            {name: value for name, value in arguments.items() if name not in BOUNDARY_ARGUMENTS},
            named | ({"return_dict"} if takes_any and is_stock else set()),
            packing,
        )

    def _run_in_one_pass(self, arguments: Arguments, packing: Packing, device: torch.device) -> Any:
        scope, has_interface = _Scope(is_decided=True), _has_interface(self.model)
        # Without the interface, flash attention looks for zeros. Rotary embeddings see only differences.
        if arguments.get("position_ids") is None or not has_interface:
            arguments["position_ids"] = packing.places().to(device)
        if not _uses_flash(self.model):
            scope = scope._replace(numbers=packing.numbers().to(device), lengths=packing.lengths)
        elif has_interface:
            is_ours = self.model.config._attn_implementation == _flash_loading.FLASH
            place = "cpu" if is_ours and _flash_loading.stands_in() else device  # spares a wait a layer
            bounds = torch.tensor([*packing.starts(), sum(packing.lengths)], dtype=torch.int32, device=place)
            arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            arguments |= {"max_length_q": max(packing.lengths), "max_length_k": max(packing.lengths)}
        return self._within(scope, arguments)

    def _run_in_graph(self, arguments: Arguments, marks: Marks) -> Any:
        body = getattr(self.model, self.model.base_model_prefix, self.model)
        is_plain = _is_plain(body, marks.position_ids is not None)
        cause = "" if is_plain else refusal(self.model, "a compiled graph cannot run them one by one")
        numbers, places = torch.ops.hf_anydevice.sample_numbers(marks.tokens.detach(), *marks[1:], cause)
        if not is_plain:
            # The numbers are zeros here. A check whose result is unused would be cut from the graph.
            name = "input_ids" if marks.tokens.ndim == 2 else "inputs_embeds"
            tokens = marks.tokens + numbers.amax().to(marks.tokens.dtype)
            return self._within(_Scope(is_decided=True), {**arguments, name: tokens})
        if arguments.get("position_ids") is None:
            arguments = {**arguments, "position_ids": places}
        return self._within(_Scope(is_decided=True, numbers=numbers), arguments)

    def _within(self, scope: _Scope, options: Arguments, values: tuple[Any, ...] = ()) -> Any:
        outer, running.scope = running.scope, scope
        try:
            return self.forward(self.model, *values, **options)
        finally:
            running.scope = outer

    def _has_inner_model(self) -> bool:
        return any(isinstance(part, self.base) and part is not self.model for part in self.model.modules())


def _device_of(arguments: Arguments) -> torch.device:
    tokens = tokens_of(arguments)
    assert tokens is not None
    return tokens.device


def _is_plain(body: Any, has_positions: bool) -> bool:
    config = body.config
    if _module_of(body) not in PLAIN_MODULES or getattr(config, "add_cross_attention", False):
        return False
    if config.model_type in NOT_FROM_ZERO and not has_positions:
        return False
    if not _has_interface(body):
        return _uses_flash(body) and config.model_type in FLASH_READS_POSITIONS
    return _uses_flash(body) or config._attn_implementation in _MASKED


def _module_of(model: Any) -> str:
    # FSDP and parametrizations put a class of their own in front.
    modules = [cls.__module__ for cls in type(model).__mro__ if not cls.__module__.startswith("torch.")]
    return modules[0]


def _has_interface(body: Any) -> bool:
    names = vars(sys.modules[_module_of(body)])
    has_masks = "create_causal_mask" in names or "create_bidirectional_mask" in names
    return has_masks and "ALL_ATTENTION_FUNCTIONS" in names


def _uses_flash(model: Any) -> bool:
    return "flash" in (model.config._attn_implementation or "")


def _outside_graph(function: Original) -> Original:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _is_being_exported() -> bool:
    """An exported program must run without this package."""
    return torch.jit.is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False)


def _separate_in_masks(patch: Patcher, names: tuple[str, ...]) -> None:
    masking = importlib.import_module("transformers.masking_utils")
    builders = masking.AttentionMaskInterface._global_mapping

    def separating(original: Original) -> Original:
        def build(*arguments: Any, **options: Any) -> Any:
            numbers = running.scope.numbers
            if numbers is not None and "mask_function" in options:
                # A static cache has slots beyond the tokens.
                spare = options["kv_length"] - numbers.shape[1]
                numbers = torch.nn.functional.pad(numbers, (0, spare), value=-1) if spare > 0 else numbers
                same_sample = masking.packed_sequence_mask_function(numbers)
                options["mask_function"] = masking.and_masks(options["mask_function"], same_sample)
                options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
            return original(*arguments, **options)

        return build

    for name in names:
        patch.set_item(builders, name, separating(builders[name]))
