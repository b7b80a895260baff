"""Wraps each model's `forward`, so that samples packed into one row do not see each other.

The outermost model reads the *marks*, the arguments that say where samples start, since many heads do not
pass them on. Its *body*, the inner model that mixes tokens, then runs once under a mask if it is plain, and
otherwise once for each length of sample. The head and its loss get the packed rows either way.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._modes import is_exporting, is_traced, is_transformed
from ...patching import Original, Patcher, is_older
from .apart import can_split, refusal, run_apart
from .marks import BOUNDARY_ARGUMENTS, Marks, Packing, find_packing, per_token, read_marks, tokens_of
from .models import has_interface, is_plain, uses_flash, wrap_forwards
from .scope import DECIDED, Scope, running, within

Applies = Callable[[Any, torch.device], bool]
Arguments = dict[str, Any]
Run = Callable[[], Any]
_OWN_MARKS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")
# That compiler cannot set a thread-local attribute, so it would leave the graph for each scope.
_IS_EARLY_COMPILER = is_older("torch", "2.6")

# Which calls are served: the fix adds one test, and `register_attention` another.
# They are kept by the patcher's id, since the compiler of torch 2.4 takes no object as key.
_served: dict[int, Applies] = {}


def keep_samples_apart(modeling_utils: Any, patch: Patcher, applies: Applies) -> None:
    patch.set_item(_served, id(patch), applies)
    wrap_forwards(modeling_utils.PreTrainedModel, patch, _wrapper_for)


def separate_in_masks(masking: Any, patch: Patcher) -> None:
    patch.around(masking, "sdpa_mask", [masking.AttentionMaskInterface._global_mapping])(_separate)


def without_packing(generate: Original, /, *arguments: Any, **options: Any) -> Any:
    """Around `generate`, which makes position ids of its own: reading them would only cost a wait."""
    return within(DECIDED, generate, *arguments, **options)


@functools.cache
def _wrapper_for(cls: type) -> Original | None:
    parameters = list(inspect.signature(vars(cls)["forward"]).parameters.values())[1:]
    positional = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
    named = frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    if "input_ids" not in named and "inputs_embeds" not in named:
        return None
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    is_stock = cls.__module__.startswith("transformers.")

    def forward(original: Original, model: Any, /, *values: Any, **options: Any) -> Any:
        if running.scope.is_decided and running.scope.packing is None:
            return original(model, *values, **options)
        # The compiler of torch 2.4 takes any `strict` for true.
        arguments = {**dict(zip(positional, values)), **options}  # noqa: B905
        tokens = tokens_of(arguments)
        if (
            tokens is None
            or tokens.shape[1] < 2
            or len(arguments) != len(values) + len(options)
            or not any(applies(model, tokens.device) for applies in _served.values())
            or _must_not_read()
        ):
            return original(model, *values, **options)
        # Run from this frame, which each class has to itself: the compiler caches only so many to a frame.
        return _Call(original, model, named, takes_any, is_stock).plan(arguments, tokens, values, options)()

    return forward


class _Call(NamedTuple):
    forward: Original
    model: Any
    named: frozenset[str]
    takes_any: bool
    is_stock: bool

    def plan(self, arguments: Arguments, tokens: Tensor, values: tuple[Any, ...], options: Arguments) -> Run:
        outer = running.scope
        if outer.takers is not None and self._may_have_other_marks(arguments, outer.packing):
            outer.takers.append(self.model)
            outer = Scope()
        marks = None if outer.is_decided else read_marks(arguments, uses_flash(self.model))
        if _must_do_without_scope() and outer.packing is None and not uses_flash(self.model):
            if marks is None:
                return functools.partial(self.forward, self.model, *values, **options)
            return functools.partial(self.forward, self.model, **self._refusing_packing(arguments, marks))
        if marks is None and outer.packing is not None:
            if tokens.shape[:2] == outer.packing.shape:
                return self._plan_packed(arguments, outer.packing, outer.takers or [], tokens.device)
        elif marks is not None and torch.compiler.is_compiling() and not uses_flash(self.model):
            if self.is_stock or not self._has_inner_model():
                return self._plan_in_graph(arguments, marks)
        elif marks is not None and (found := _outside_graph(find_packing)(marks)):
            takers, packing = (
                [self.model],
                found._replace(position_ids=per_token(arguments.get("position_ids"), tokens)),
            )
            run = self._plan_packed(arguments, packing, takers, tokens.device)
            return functools.partial(self._run_and_check, run, takers)
        return self._within(Scope(is_decided=self.is_stock), options, values)

    def _run_and_check(self, run: Run, takers: list[Any]) -> Any:
        output = run()
        if self.is_stock and len(takers) == 1:  # other code may have unpacked the samples itself
            raise ValueError(refusal(self.model, "no model within it is called with these tokens"))
        return output

    def _may_have_other_marks(self, arguments: Arguments, packing: Packing | None) -> bool:
        """A wrapper or hook of the user's may have changed the positions or the mask since they were read."""
        if packing is None or packing.is_stated or packing.position_ids is None:
            return False
        is_wrapped = "forward" in vars(self.model) or bool(self.model._forward_pre_hooks)
        return (
            is_wrapped and getattr(arguments.get("position_ids"), "ndim", None) == packing.position_ids.ndim
        )

    def _plan_packed(
        self, arguments: Arguments, packing: Packing, takers: list[Any], device: torch.device
    ) -> Run:
        named, is_stock, positions = self.named, self.is_stock, packing.position_ids
        if any(arguments.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds")):
            raise ValueError(refusal(self.model, "nothing says which outputs belong to which input"))
        if is_stock:
            # Many models refuse the marks, or take position ids only to warn that they ignore them.
            unwanted = BOUNDARY_ARGUMENTS + (() if "position_ids" in named else ("position_ids",))
            arguments = {name: value for name, value in arguments.items() if name not in unwanted}
        is_head = "labels" in named or not is_stock or not can_split(arguments, packing)
        if is_head and self._has_inner_model():
            return self._within(Scope(is_stock, packing, takers), arguments)

        takers.append(self.model)
        if not is_stock and any(arguments.get(name) is not None for name in named.intersection(_OWN_MARKS)):
            return self._within(DECIDED, arguments)  # it was written for packed rows
        if positions is not None and "position_ids" in named and arguments.get("position_ids") is None:
            arguments = {**arguments, "position_ids": positions.to(device)}
        mask = arguments.get("attention_mask")
        is_padding_mask = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        if packing.holes is None and is_padding_mask and is_plain(self.model, positions is not None):
            return self._plan_one_pass({**arguments, "attention_mask": None}, packing, device)
        arguments = {name: value for name, value in arguments.items() if name not in BOUNDARY_ARGUMENTS}
        accepts = named | ({"return_dict"} if self.takes_any and is_stock else set())
        forward = self._within(DECIDED, {})
        return functools.partial(_outside_graph(run_apart), forward, self.model, arguments, accepts, packing)

    def _plan_one_pass(self, arguments: Arguments, packing: Packing, device: torch.device) -> Run:
        scope = DECIDED
        # Without the interface, flash attention looks for zeros. Rotary embeddings see only differences.
        if arguments.get("position_ids") is None or not has_interface(self.model):
            arguments["position_ids"] = packing.places().to(device)
        if not uses_flash(self.model):
            scope = scope._replace(numbers=packing.numbers().to(device), lengths=packing.lengths)
            # Given a mask, upstream does not look for the samples again, and still says how plain its own is.
            arguments["attention_mask"] = torch.ones(packing.shape, dtype=torch.long, device=device)
        elif has_interface(self.model):
            place = "cpu" if _has_our_flash(self.model) else device  # spares a wait a layer
            bounds = torch.tensor([*packing.starts(), sum(packing.lengths)], dtype=torch.int32, device=place)
            arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            arguments |= {"max_length_q": max(packing.lengths), "max_length_k": max(packing.lengths)}
        return self._within(scope, arguments)

    def _plan_in_graph(self, arguments: Arguments, marks: Marks) -> Run:
        body = getattr(self.model, self.model.base_model_prefix, self.model)
        if not is_plain(body, arguments.get("position_ids") is not None):
            return self._within(DECIDED, self._refusing_packing(arguments, marks))
        numbers, places = torch.ops.hf_anydevice.sample_numbers(marks.tokens.detach(), *marks[1:], "")
        if arguments.get("position_ids") is None:
            arguments = {**arguments, "position_ids": places}
        return self._within(Scope(is_decided=True, numbers=numbers), arguments)

    def _refusing_packing(self, arguments: Arguments, marks: Marks) -> Arguments:
        """Returns the same arguments, and makes the compiled graph raise if they turn out to be packed."""
        cause = refusal(self.model, "a compiled graph cannot run them one by one")
        numbers, _ = torch.ops.hf_anydevice.sample_numbers(marks.tokens.detach(), *marks[1:], cause)
        # The numbers are zeros here. A check whose result is unused would be cut from the graph.
        name = "input_ids" if marks.tokens.ndim == 2 else "inputs_embeds"
        return {**arguments, name: marks.tokens + numbers.amax().to(marks.tokens.dtype)}

    def _within(self, scope: Scope, options: Arguments, values: tuple[Any, ...] = ()) -> Run:
        return functools.partial(within, scope, self.forward, self.model, *values, **options)

    def _has_inner_model(self) -> bool:
        return sum(hasattr(type(part), "base_model_prefix") for part in self.model.modules()) > 1


def _has_our_flash(model: Any) -> bool:
    loaded = getattr(sys.modules["transformers.modeling_flash_attention_utils"], "_flash_fn", None)
    is_ours = getattr(loaded, "__module__", "").startswith("hf_anydevice.")
    return is_ours and model.config._attn_implementation == "flash_attention_2"


def _outside_graph(function: Original) -> Original:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _must_do_without_scope() -> bool:
    return _IS_EARLY_COMPILER and torch.compiler.is_compiling()


def _must_not_read() -> bool:
    """An exported or traced graph must run without this package, so it cannot look for packed samples."""
    if not torch.compiler.is_compiling():
        return is_traced()
    return is_exporting() or is_transformed()


def _separate(build: Original, batch: int, queries: Any, length: int, **options: Any) -> Any:
    """Around `sdpa_mask`, from which eager attention's mask is made too."""
    if (numbers := running.scope.numbers) is not None:
        spare = length - numbers.shape[1]  # a static cache has slots beyond the tokens
        spans = torch.nn.functional.pad(numbers, (0, spare), value=-1) if spare > 0 else numbers
        sees = options["mask_function"]
        options["mask_function"] = lambda row, head, query, key: (
            sees(row, head, query, key) & (spans[row, query] == spans[row, key])
        )
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return build(batch, queries, length, **options)
