"""Programs that change a tensor in place, or replace a function, and rely on seeing the change."""

from __future__ import annotations

import functools
import importlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..._agreement import noise
from .._trial import Trial, Values, gradients, step

_LLAMA = "transformers.models.llama.modeling_llama"


def edited_mask(trial: Trial) -> Values:
    """Hides ever more of a prompt. Tensors that are made in inference mode do not count their edits."""
    model, logits = trial.model().eval(), []
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True}
    with torch.inference_mode():
        tokens = trial.batch()["input_ids"]
        mask = torch.ones_like(tokens)
        for hidden in (0, trial.size.length // 4, trial.size.length // 2):
            mask[:, :hidden] = 0
            logits += model.generate(tokens, attention_mask=mask, output_logits=True, **options).logits
    return {"logits": logits}


def wrapped_forward(trial: Trial) -> Values:
    """A wrapper round the inner model cuts each row into four samples, by their position ids."""
    model = trial.model(use_cache=False)
    inner = model.base_model.forward
    positions = torch.arange(trial.size.length // 4, device=trial.device).repeat(trial.size.rows, 4)

    @functools.wraps(inner)
    def in_quarters(*arguments: Any, **options: Any) -> Any:
        return inner(*arguments, **{**options, "position_ids": positions})

    model.base_model.forward = in_quarters
    return step(model, trial.batch())


def replaced_rotation(trial: Trial) -> Values:
    """The replacement of `rotate_half` agrees with the original in the first call, and not in the second."""
    llama = importlib.import_module(_LLAMA)
    original, model, inputs = llama.rotate_half, trial.model().eval(), trial.batch()
    logits: list[Tensor] = []

    def reversed_later(states: Tensor) -> Tensor:
        return -original(states) if logits else original(states)

    with mock.patch.object(llama, "rotate_half", reversed_later), torch.no_grad():
        for _ in range(2):
            logits.append(model(**inputs).logits)
    return {"logits": logits}


def kept_gradients(trial: Trial) -> Values:
    """Clipping works in place, so whoever holds a gradient's memory sees it."""
    model = trial.model()
    model(**trial.labelled_batch())[0].backward()
    storages = [gradient.untyped_storage() for gradient in gradients(model)]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    return {"kept": [torch.empty(0, device=trial.device).set_(storage) for storage in storages]}


def overwritten_norm_input(trial: Trial) -> Values:
    """In half precision the norm saves a float32 copy for backward, so its input may be written to."""
    norm = importlib.import_module(_LLAMA).LlamaRMSNorm(64).to(trial.device, torch.bfloat16)
    start = noise(4, 16, 64).to(trial.device, torch.bfloat16).requires_grad_()
    residual = start * 2
    residual += norm(residual)
    residual.float().sin().sum().backward()
    return {"residual": residual, "gradients": [start.grad, norm.weight.grad]}


def copied_mask(trial: Trial) -> Values:
    """An edit of a copy of transformers' mask must reach the copy, and not the original."""
    masking = importlib.import_module("transformers.masking_utils")
    model, inputs = trial.model(), trial.batch()
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    mask = masking.create_causal_mask(model.config, embeddings, inputs["attention_mask"], None)
    copies = [mask.clone(), mask.to(copy=True), mask.to("cpu", copy=True)]
    for number, duplicate in enumerate(copies, 1):
        duplicate[..., -64 * number :] = False
    return {"keys seen by the last query": [each[..., -1, :].sum() for each in (mask, *copies)]}
