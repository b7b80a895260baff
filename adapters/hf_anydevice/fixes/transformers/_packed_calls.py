"""Sees every model's forward, and keeps packed samples from meeting in it.

The outermost model reads the marks, since many heads do not pass them on. Its *body*, the model within that
mixes tokens, is then run in one pass under a mask if it is plain, and otherwise once for each length of sample.
The head and its loss get one packed row either way.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...patching import Original, Patcher
from . import _flash_loading
from ._apart import can_split, refusal, run_apart
from ._packed_inputs import BOUNDARY_ARGUMENTS, Marks, Packing, find_packing, read_marks, tokens_of
from ._plain_models import PLAIN_MODULES

Applies = Callable[[Any, torch.device], bool]
Arguments = dict[str, Any]
_MASKED = ("sdpa", "eager", "anydevice")
# On releases without the attention interface, these hand their position ids to flash attention.
_FLASH_READS_POSITIONS = (
    "gemma",
    "llama",
    "mistral",
    "mixtral",
    "olmo",
    "phi",
    "phi3",
    "qwen2",
    "starcoder2",
)


class _Running(threading.local):
    def __init__(self) -> None:
        # The marks have been read by a model further out. Position ids that it makes are not the user's.
        self.is_decided = False
        # Samples that still wait for the body.
        self.pending: Packing | None = None
        # While a plain body runs: each token's span (B, L), and outside compiled graphs their lengths.
        self.numbers: Tensor | None = None
        self.lengths: list[int] | None = None


running = _Running()


def keep_samples_apart(modeling_utils: Any, patch: Patcher, applies: Applies) -> None:
    base = modeling_utils.PreTrainedModel
    previous = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, **options: Any) -> None:
        (previous.__get__(None, cls) if previous else super(base, cls).__init_subclass__)(**options)
        if patch.is_live:
            _guard(cls, base, patch, applies)

    patch.set(base, "__init_subclass__", classmethod(__init_subclass__))
    for cls in set(_subclasses(base)):
        _guard(cls, base, patch, applies)
    if hasattr(modeling_utils, "AttentionInterface"):
        _separate_in_masks(patch)


def _subclasses(cls: type) -> Iterator[type]:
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
    is_stock = cls.__module__.startswith("transformers.")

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
            or (running.is_decided and running.pending is None)
            or _is_being_exported()
        ):
            return original(model, *values, **options)
        return _Call(original, model, arguments, named, takes_any, is_stock, base).run()


class _Call:
    def __init__(
        self,
        forward: Original,
        model: Any,
        arguments: Arguments,
        named: frozenset[str],
        takes_any: bool,
        is_stock: bool,
        base: type,
    ) -> None:
        self.forward, self.model, self.arguments = forward, model, arguments
        self.named, self.takes_any, self.is_stock, self.base = named, takes_any, is_stock, base

    def run(self) -> Any:
        if running.pending is not None:
            return self._run_packed(running.pending)
        marks = read_marks(self.arguments)
        if marks is not None and torch.compiler.is_compiling() and not self._uses_flash():
            return self._run_in_graph(marks)
        packing = None if marks is None else _outside_graph(find_packing)(marks)
        if packing is None:
            return self._within(self.arguments, is_decided=self.is_stock)
        running.pending = packing
        try:
            output = self._run_packed(packing)
            if running.pending is not None:
                raise ValueError(refusal(self.model, "no model within it is called with these tokens"))
            return output
        finally:
            running.pending = None

    def _run_packed(self, packing: Packing) -> Any:
        tokens = tokens_of(self.arguments)
        if tokens is None or tokens.shape[:2] != packing.shape:
            return self._within(self.arguments)  # a tower for another kind of input
        arguments = self._without_marks() if self.is_stock else dict(self.arguments)
        has_inner = any(
            isinstance(part, self.base) and part is not self.model for part in self.model.modules()
        )
        is_head = "labels" in self.named or not self.is_stock or not can_split(arguments, packing)
        if has_inner and is_head:
            return self._within(arguments)

        running.pending = None
        if packing.position_ids is not None and "position_ids" in self.named:
            if arguments.get("position_ids") is None:
                arguments["position_ids"] = packing.position_ids.to(tokens.device)
        if packing.holes is None and isinstance(arguments.get("attention_mask"), Tensor | None):
            if self._is_plain():
                return self._run_in_one_pass(arguments, packing, tokens.device)
        arguments = {name: value for name, value in arguments.items() if name not in BOUNDARY_ARGUMENTS}
        accepts = self.named | ({"return_dict"} if self.takes_any else set())
        return _outside_graph(run_apart)(self._within, self.model, arguments, accepts, packing)

    def _run_in_one_pass(self, arguments: Arguments, packing: Packing, device: torch.device) -> Any:
        arguments["attention_mask"] = None
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = packing.places().to(device)
        if not self._uses_flash():
            return self._within(arguments, numbers=packing.numbers().to(device), lengths=packing.lengths)
        if not self._has_interface():
            # Flash attention looks for zeros here, and rotary embeddings see only differences.
            return self._within({**arguments, "position_ids": packing.places().to(device)})
        is_ours = (
            self.model.config._attn_implementation == _flash_loading.FLASH and _flash_loading.stands_in()
        )
        starts = [*packing.starts(), sum(packing.lengths)]
        bounds = torch.tensor(starts, dtype=torch.int32, device="cpu" if is_ours else device)
        longest = max(packing.lengths)
        return self._within(
            {**arguments, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            | {"max_length_q": longest, "max_length_k": longest}
        )

    def _run_in_graph(self, marks: Marks) -> Any:
        is_plain = self._is_plain(getattr(self.model, self.model.base_model_prefix, self.model))
        cause = "" if is_plain else refusal(self.model, "a compiled graph cannot run them one by one")
        numbers, places = torch.ops.hf_anydevice.sample_numbers(marks.tokens.detach(), *marks[1:], cause)
        arguments = dict(self.arguments)
        if not is_plain:
            # The numbers are zeros here. A check whose result is unused would be cut from the graph.
            name = "input_ids" if marks.tokens.ndim == 2 else "inputs_embeds"
            arguments[name] = marks.tokens + numbers.amax().to(marks.tokens.dtype)
            return self._within(arguments)
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = places
        return self._within(arguments, numbers=numbers)

    def _within(
        self,
        arguments: Arguments,
        is_decided: bool = True,
        numbers: Tensor | None = None,
        lengths: list[int] | None = None,
    ) -> Any:
        before = running.is_decided, running.numbers, running.lengths
        running.is_decided, running.numbers, running.lengths = is_decided, numbers, lengths
        try:
            return self.forward(self.model, **arguments)
        finally:
            running.is_decided, running.numbers, running.lengths = before

    def _without_marks(self) -> Arguments:
        """Many models refuse the marks, or take position ids only to warn that they ignore them."""
        unwanted = (
            BOUNDARY_ARGUMENTS if "position_ids" in self.named else (*BOUNDARY_ARGUMENTS, "position_ids")
        )
        return {name: value for name, value in self.arguments.items() if name not in unwanted}

    def _is_plain(self, body: Any = None) -> bool:
        body = self.model if body is None else body
        if type(body).__module__ not in PLAIN_MODULES:
            return False
        if getattr(body.config, "add_cross_attention", False):
            return False
        if not self._has_interface(body):
            return self._uses_flash() and body.config.model_type in _FLASH_READS_POSITIONS
        return self._uses_flash() or body.config._attn_implementation in _MASKED

    def _has_interface(self, body: Any = None) -> bool:
        module = sys.modules[type(self.model if body is None else body).__module__]
        return hasattr(module, "create_causal_mask") or hasattr(module, "create_bidirectional_mask")

    def _uses_flash(self) -> bool:
        return "flash" in (self.model.config._attn_implementation or "")


def _outside_graph(function: Original) -> Original:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _is_being_exported() -> bool:
    """An exported program must run without this package."""
    return torch.jit.is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False)


def _separate_in_masks(patch: Patcher) -> None:
    masking = importlib.import_module("transformers.masking_utils")
    builders = masking.AttentionMaskInterface._global_mapping

    def separating(original: Original) -> Original:
        def build(*arguments: Any, **options: Any) -> Any:
            numbers = running.numbers
            if numbers is not None and "mask_function" in options:
                # A static cache has slots beyond the tokens.
                spare = options["kv_length"] - numbers.shape[1]
                numbers = torch.nn.functional.pad(numbers, (0, spare), value=-1) if spare > 0 else numbers
                same_sample = masking.packed_sequence_mask_function(numbers)
                options["mask_function"] = masking.and_masks(options["mask_function"], same_sample)
                options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
            return original(*arguments, **options)

        return build

    for name in ("sdpa", "eager"):
        patch.set_item(builders, name, separating(builders[name]))
