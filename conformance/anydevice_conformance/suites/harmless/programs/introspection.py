"""Programs that look at a model: they copy it, read its signatures, or hook its layers."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._trial import Trial, Values, step

_SCRIPT = Path(__file__).with_name("main_script.py")


def _logits(model: Any, trial: Trial) -> Tensor:
    with torch.no_grad():
        return model(**trial.batch())[0]


def deepcopy(trial: Trial) -> Values:
    model = trial.model()
    _logits(model, trial)  # a call may leave something behind
    duplicate = copy.deepcopy(model)
    torch.nn.init.zeros_(model.get_input_embeddings().weight)  # shows a copy that still calls its original
    return {"logits": _logits(duplicate, trial)}


def _round_trip(trial: Trial, model: Any, library: Any, **options: Any) -> Values:
    _logits(model, trial)
    stored = library.dumps(model.cpu(), **options)
    logits = _logits(library.loads(stored).to(trial.device), trial)
    return {"logits": logits, "needs this package to load": b"hf_anydevice" in stored}


def pickled(trial: Trial) -> Values:
    return _round_trip(trial, trial.model(), pickle)


@contextlib.contextmanager
def _class_in_main() -> Iterator[Any]:
    main = vars(sys.modules["__main__"])
    before = dict(main)
    exec(compile(_SCRIPT.read_text(encoding="utf-8"), _SCRIPT, "exec", dont_inherit=True), main)
    try:
        yield main["Tempered"]
    finally:
        for name in main.keys() - before.keys():
            del main[name]
        main.update(before)


def dill_from_main(trial: Trial) -> Values:
    """As `datasets.map` stores a model, to find its cache."""
    with _class_in_main() as tempered:
        return _round_trip(trial, tempered(trial.model()), importlib.import_module("dill"), recurse=True)


def cloudpickle_from_main(trial: Trial) -> Values:
    with _class_in_main() as tempered:
        return _round_trip(trial, tempered(trial.model()), importlib.import_module("cloudpickle"))


def _described(function: Any) -> tuple[Any, ...]:
    """Without annotations and defaults, whose text can hold an address."""
    spec = inspect.getfullargspec(function)
    parameters = [(name, str(found.kind)) for name, found in inspect.signature(function).parameters.items()]
    names = function.__module__, function.__qualname__
    return *names, spec.args, spec.varargs, spec.varkw, spec.kwonlyargs, len(spec.defaults or ()), parameters


def signatures(trial: Trial) -> Values:
    import accelerate
    import transformers

    model = trial.model()
    classes = {type(part) for part in model.modules()}
    values: Values = {f"{cls.__name__}.forward": _described(cls.forward) for cls in classes}
    for cls in (type(model), transformers.Trainer, transformers.TrainingArguments, accelerate.Accelerator):
        for name in dir(cls):
            if inspect.isfunction(method := inspect.getattr_static(cls, name, None)):
                values[f"{cls.__name__}.{name}"] = _described(method)
    return values


def attributes(trial: Trial) -> Values:
    """What a call leaves on the model, which `save_pretrained`, pickles and other libraries would meet."""
    model = trial.model()
    _logits(model, trial)
    values: Values = {f"attributes of {name}": sorted(vars(part)) for name, part in model.named_modules()}
    return {**values, "config": model.config.to_json_string(use_diff=False)}


def _attention_layers(model: Any) -> list[Any]:
    return [part for part in model.modules() if type(part).__name__.endswith("Attention")]


def _received(nested: Any) -> tuple[list[str], list[Tensor]]:
    """The type of everything, and the last rows of each tensor, since a whole mask is large."""
    leaves = tree_leaves(nested)
    types = [f"{type(leaf).__name__}{list(getattr(leaf, 'shape', ())) or ''}" for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim > 1]
    return types, [tensor.detach()[..., -8:, :].clamp(min=-1e4).clone() for tensor in tensors]


def _hooked(trial: Trial, register: str) -> Values:
    model = trial.model(use_cache=False)
    values: Values = {}

    def record(layer: Any, *received: Any) -> None:
        call = len(values) // 2
        values[f"types in call {call}"], values[f"tensors in call {call}"] = _received(received)

    for layer in _attention_layers(model):
        getattr(layer, register)(record, with_kwargs=True)
    model(**trial.batch())
    assert values, "no hook was called"
    return values


def forward_hooks(trial: Trial) -> Values:
    return _hooked(trial, "register_forward_hook")


def pre_hooks(trial: Trial) -> Values:
    return _hooked(trial, "register_forward_pre_hook")


def output_attentions(trial: Trial) -> Values:
    types, weights = _received(trial.model()(**trial.batch(), output_attentions=True).attentions)
    return {"types": types, "weights": weights}


def saved_tensor_hooks(trial: Trial) -> Values:
    """As activation offloading does, keep copies for backward and not the tensors themselves."""
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda kept: kept):
        return step(trial.model(), trial.labelled_batch())
