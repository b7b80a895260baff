"""Training, inference and generation, as most scripts do them."""

from __future__ import annotations

import functools
import tempfile
from typing import Any

import torch
from torch.utils import checkpoint

from .. import _families
from .._trial import Trial, Values, gradients, step

_DROPOUT = 0.1


def training(trial: Trial) -> Values:
    model = trial.model()
    values = step(model, trial.labelled_batch())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return {**values, "weights": list(model.parameters())}


def dropout(trial: Trial) -> Values:
    return step(trial.model(dropout=_DROPOUT), trial.labelled_batch())


def inference(trial: Trial) -> Values:
    with torch.no_grad():
        return {"logits": trial.model().eval()(**trial.batch())[0]}


def inference_mode(trial: Trial) -> Values:
    model, inputs = trial.model().eval(), trial.batch()
    with torch.inference_mode():
        return {"logits": model(**inputs)[0]}


def generate(trial: Trial, **options: Any) -> Values:
    inputs = trial.batch()
    inputs.pop("decoder_input_ids", None)
    model = trial.model().eval()
    options |= {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    output = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return {"tokens": output.sequences, "logits": list(output.logits)}


def beam_search(trial: Trial) -> Values:
    return generate(trial, num_beams=2)


def position_ids(trial: Trial) -> Values:
    return step(trial.model(), trial.positioned_batch())


def two_segments(trial: Trial) -> Values:
    """Two segments, each numbered from zero. Beside a mask they are one sample, and see each other."""
    inputs = trial.batch()
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    question = trial.size.length // 8
    places = torch.cat([torch.arange(question), torch.arange(trial.size.length - question)])
    inputs["position_ids"] = places.repeat(trial.size.rows, 1).to(trial.device)
    model = trial.model().eval()
    with torch.no_grad():
        # Twice, since a model may be slowed only once for the sake of a notice.
        return {"logits": [model(**inputs)[0] for _ in range(2)]}


def repeated_positions(trial: Trial) -> Values:
    """A prefix whose tokens all have position zero. Beside a mask, the row is one sample."""
    inputs = trial.batch()
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    places = (torch.arange(trial.size.length) - trial.size.length // 2).clamp(min=0)
    inputs["position_ids"] = places.repeat(trial.size.rows, 1).to(trial.device)
    return step(trial.model(), inputs)


def own_mask(trial: Trial) -> Values:
    """A prefix whose tokens all see each other, given as a mask of four dimensions."""
    inputs, length = trial.batch(), trial.size.length
    visible = torch.ones(trial.size.rows, 1, length, length, dtype=torch.bool, device=trial.device).tril()
    visible[..., : length // 2] = True
    if "attention_mask" in inputs:
        visible &= inputs["attention_mask"].bool()[:, None, None]
    inputs["attention_mask"] = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    return step(trial.model(), inputs)


def autocast(trial: Trial) -> Values:
    model, inputs = trial.model(), trial.batch()
    with torch.autocast(trial.device.type, torch.bfloat16):
        logits = model(**inputs)[0]
    logits.float().square().mean().backward()
    return {"output": logits, "gradients": gradients(model)}


def _checkpointed(trial: Trial, dropout: float = 0.0, **options: Any) -> Values:
    model = trial.model(dropout=dropout)
    if trial.family.kind == "torch":
        for layer in model.layers:
            layer.forward = functools.partial(_recomputed, layer.forward, options)
    else:
        model.gradient_checkpointing_enable(options)
    return step(model, trial.labelled_batch())


def _recomputed(forward: Any, options: dict[str, Any], hidden: Any, src_key_padding_mask: Any) -> Any:
    padded_forward = functools.partial(forward, src_key_padding_mask=src_key_padding_mask)
    return checkpoint.checkpoint(padded_forward, hidden, **options)


def checkpointing(trial: Trial) -> Values:
    return _checkpointed(trial, use_reentrant=False)


def reentrant_checkpointing(trial: Trial) -> Values:
    return _checkpointed(trial, use_reentrant=True)


def checkpointed_dropout(trial: Trial) -> Values:
    return _checkpointed(trial, _DROPOUT, use_reentrant=False)


def selective_checkpointing(trial: Trial) -> Values:
    products = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
    keep_products = functools.partial(checkpoint.create_selective_checkpoint_contexts, products)
    return _checkpointed(trial, use_reentrant=False, context_fn=keep_products)


def _trainer(trial: Trial, folder: str, **settings: Any) -> Any:
    import transformers

    inputs = _families.batch(trial.family, trial.size, trial.case.is_padded)
    inputs["labels"] = _families.labels(inputs)
    samples = 2 * [{name: rows[row] for name, rows in inputs.items()} for row in range(trial.size.rows)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=trial.device.type == "cpu",
        per_device_train_batch_size=trial.size.rows,
        per_device_eval_batch_size=trial.size.rows,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    model = trial.model(use_cache=False)
    return transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)


def trainer(trial: Trial) -> Values:
    with tempfile.TemporaryDirectory() as folder:
        made = _trainer(trial, folder, max_steps=2, optim="adamw_torch")
        loss = made.train().training_loss
    return {"loss": torch.tensor(loss), "weights": list(made.model.parameters())}


def trainer_evaluation(trial: Trial) -> Values:
    with tempfile.TemporaryDirectory() as folder:
        made = _trainer(trial, folder, eval_accumulation_steps=1)
        return {"logits": torch.from_numpy(made.predict(made.eval_dataset).predictions)}


def bert_base(trial: Trial) -> Values:
    """The real size: twelve layers of twelve heads, with dropout."""
    import transformers

    config = transformers.BertConfig(attn_implementation="sdpa")
    model = transformers.BertForSequenceClassification(config).to(trial.device).train()
    classes = torch.arange(trial.size.rows, device=trial.device) % config.num_labels
    loss = model(**trial.batch(), labels=classes).loss
    loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    return {"loss": loss, "gradients": gradients(model.bert.encoder.layer[0])}
