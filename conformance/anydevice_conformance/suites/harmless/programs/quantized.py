"""Quantized checkpoints that stock transformers loads, and that fit on the device."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..._agreement import noise
from .._trial import Trial, Values


def _handled_as_any_model(trial: Trial, save: Callable[[Path], Path]) -> Values:
    import transformers

    with trial.host.paused(), tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(save(Path(folder))).to(trial.device)
    tokens = trial.batch()["input_ids"][:2]
    with_graph = model(tokens).logits
    # The graph still holds the weights while they move.
    model.cpu().to(trial.device).requires_grad_(False)
    matrices = [weight for weight in model.base_model.layers[0].parameters() if weight.ndim > 1]
    products = [weight @ weight.new_ones(2, 1, weight.shape[-1], 3) for weight in matrices]
    for weight in matrices:
        weight.data = shared = weight.data.clone()
        shared.mul_(0.5)
    return {"logits": [with_graph, model(tokens).logits], "products": products}


def fp8_that_fits(trial: Trial) -> Values:
    from ...fixes import _checkpoints

    return _handled_as_any_model(trial, _checkpoints.fp8)


def mxfp4_that_fits(trial: Trial) -> Values:
    from ...fixes import _checkpoints

    return _handled_as_any_model(trial, _checkpoints.mxfp4)


def cpu_inputs_in_4_bits(trial: Trial) -> Values:
    """With no device map, stock leaves the model on the CPU of some machines, so scripts move no input."""
    import transformers

    with trial.host.paused(), tempfile.TemporaryDirectory() as folder:
        trial.model().save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(load_in_4bit=True)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    with trial.host.paused():
        names_this_package = b"hf_anydevice" in pickle.dumps(model)
    with torch.no_grad():
        from_embeddings = model(inputs_embeds=noise(2, 16, model.config.hidden_size)).logits
        from_tokens = model(trial.batch()["input_ids"][:2, :16].cpu()).logits
    return {"logits": [from_embeddings, from_tokens], "needs this package to load": names_this_package}
