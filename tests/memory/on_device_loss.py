"""What `use_liger_kernel=True` must not change. test_memory.py runs this on a simulated device."""

import contextlib
import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch.nn import functional

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny
from anydevice_conformance.suites.fixes.conftest import fresh_accelerate  # noqa: F401
from hf_anydevice.memory.loss import chunks
from hf_anydevice.memory.loss.deferred import DeferredLogits
from hf_anydevice.memory.loss.head import _GIVEN

DEVICE = hf_anydevice.device()
TOKENS = _tiny.tokens(2)


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=10 * tolerance, atol=tolerance, check_device=False)


def shifted(logits, labels):
    return torch.nn.CrossEntropyLoss()(logits[..., :-1, :].contiguous().view(-1, 50), labels[:, 1:].flatten())


def masked_and_smoothed(logits, labels):
    kept = labels > 10
    return functional.cross_entropy(
        logits[kept].float() * 2, labels[kept], label_smoothing=0.1, reduction="sum"
    )


def weighted_by_token(logits, labels):
    losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (losses * labels.flatten().clamp(min=0)).mean()


def with_some_words_cut(logits, labels):
    return functional.cross_entropy(logits[..., :49].flatten(0, 1), labels.flatten().clamp(max=48))


def changed_in_place(logits, labels):
    logits[:, 0] *= 3
    return shifted(logits, labels)


def with_a_second_term(logits, labels):
    return shifted(logits, labels) + logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "loss",
    [
        shifted,
        masked_and_smoothed,
        weighted_by_token,
        with_some_words_cut,
        changed_in_place,
        with_a_second_term,
    ],
)
def test_deferred_logits_give_the_plain_loss_and_gradients(loss, dtype):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 50).to(DEVICE), torch.randn(3, 11, 8).to(DEVICE).requires_grad_()
    labels = torch.randint(50, (3, 11)).masked_fill(torch.rand(3, 11) < 0.3, -100).to(DEVICE)
    inputs = [hidden, *head.parameters()]
    with torch.autocast(DEVICE.type, dtype) if dtype else contextlib.nullcontext():
        sample = head(hidden[:1, :1]).detach()
        deferred = DeferredLogits(hidden, chunks.Head.as_now(head, sample, 4, threading.Event()), sample)
        got, expected = loss(deferred, labels), loss(head(hidden), labels)
    assert (deferred._whole is None) == (loss in (shifted, masked_and_smoothed, weighted_by_token))
    gradients = torch.autograd.grad(expected / 3, inputs)
    for keeps_graph in (True, False):
        results = got, torch.autograd.grad(got / 3, inputs, retain_graph=keeps_graph)
        assert_close(results, (expected, gradients), 0.02 if dtype else 1e-5)


def test_it_is_said_once_which_savings_are_given(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("hf_anydevice._messages._said", set())
    _tiny.trainer(_tiny.llama(), DEVICE, tmp_path, use_liger_kernel=True).train()
    assert caplog.text.count(_GIVEN) == 1

    trainer = _tiny.trainer(_tiny.llama(), DEVICE, tmp_path, use_liger_kernel=True)
    shapes = []
    trainer.model.lm_head.register_forward_hook(lambda *call: shapes.append(call[-1].shape))
    trainer.train()
    assert shapes == [(2, 8, _tiny.VOCABULARY)] * 2 and "a hook watches" in caplog.text


def test_a_masked_model_takes_the_switch_too(tmp_path):
    model = masked_model()
    losses = [
        _tiny.trainer(copy.deepcopy(model), DEVICE, tmp_path, use_liger_kernel=is_on).train().training_loss
        for is_on in (True, False)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_long_attention_is_tiled_too_in_both_passes_of_a_checkpoint(tmp_path):
    results = []
    for is_on in (True, False):
        settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "gradient_checkpointing": True}
        model = _tiny.llama(num_attention_heads=8, num_hidden_layers=1)
        trainer = _tiny.trainer(model, DEVICE, tmp_path, use_liger_kernel=is_on, **settings)
        trainer.train_dataset = [{"input_ids": row, "labels": row} for row in _tiny.tokens(2, 1024)]
        with _tiny.LargestTensor() as largest:
            trainer.train()
        results.append(_tiny.weights(model))
        assert (largest.elements < 2**24) == is_on or DEVICE.type != "mps"
    assert_close(*results)


def with_adapter_on_the_head():
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    return peft.get_peft_model(_tiny.llama(), config)


def masked_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=_tiny.VOCABULARY, **sizes, **no_dropout)
    )


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("build", [_tiny.llama, with_adapter_on_the_head, masked_model])
def test_a_batch_without_labels_trains_as_without_the_switch(build, accumulated, tmp_path):
    model, results = build(), []
    for is_on in (True, False):
        settings = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": accumulated}
        trainer = _tiny.trainer(copy.deepcopy(model), DEVICE, tmp_path, use_liger_kernel=is_on, **settings)
        trainer.train_dataset = [{"input_ids": row, "labels": row * 0 - 100} for row in _tiny.tokens(8)]
        trainer.args.remove_unused_columns = False
        results.append((trainer.train().training_loss, _tiny.weights(trainer.model)))
    assert_close(*results)


def own_compute_loss(trainer, seen):
    def compute_loss(model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        seen(outputs.logits)
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    trainer.compute_loss = compute_loss


def outputs_of_trainers_loss(trainer, seen):
    def compute_loss(model, inputs, return_outputs=False, **_):
        loss, outputs = transformers.Trainer.compute_loss(trainer, model, inputs, return_outputs=True)
        seen(outputs.logits)
        return (loss, outputs) if return_outputs else loss

    trainer.compute_loss = compute_loss


def trainers_loss_function(trainer, seen):
    trainer.compute_loss_func = lambda outputs, *_, **__: seen(outputs.logits) or outputs.logits.mean()


def models_loss_function(trainer, seen):
    trainer.model.loss_function = lambda logits, *_, **__: seen(logits) or logits.mean()


def hook_on_the_model(trainer, seen):
    trainer.model.register_forward_hook(lambda *call: seen(call[-1].logits))


def wrapped_forward(trainer, seen):
    @functools.wraps(forward := trainer.model.forward)
    def wrapper(**inputs):
        outputs = forward(**inputs)
        seen(outputs.logits)
        return outputs

    trainer.model.forward = wrapper


def another_thread(trainer, seen):
    def call():
        seen(trainer.model(TOKENS.to(DEVICE), labels=TOKENS.to(DEVICE)).logits)

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(call).result()

    trainer.model.model.norm.register_forward_hook(meanwhile)


@pytest.mark.parametrize(
    "reader",
    [
        *(own_compute_loss, outputs_of_trainers_loss, trainers_loss_function, models_loss_function),
        *(hook_on_the_model, wrapped_forward, another_thread),
    ],
)
def test_user_code_gets_real_logits(reader, tmp_path):
    trainer, types = _tiny.trainer(_tiny.llama(), DEVICE, tmp_path, use_liger_kernel=True), set()
    reader(trainer, lambda logits: types.add(type(logits)))
    trainer.train()
    trainer.evaluate()
    assert types == {torch.Tensor}


@pytest.mark.parametrize("settings", [{}, {"bf16": True}], ids=["float32", "mixed"])
@pytest.mark.parametrize("is_subclassed", [False, True])
def test_the_saving_holds_where_nothing_reads_the_logits(is_subclassed, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_anydevice.memory.loss.head.rows_at_a_time", lambda *_: 2)
    model = _tiny.llama(vocab_size=4096, hidden_size=8, num_attention_heads=2).requires_grad_(False)
    model.model.norm.requires_grad_()
    trainer = _tiny.trainer(model, DEVICE, tmp_path, use_liger_kernel=True, **settings)
    if is_subclassed:
        trainer.compute_loss = functools.partial(transformers.Trainer.compute_loss, trainer)
    with _tiny.LargestTensor() as largest:
        trainer.train()
        if not is_subclassed:
            trainer.evaluate()
    assert largest.elements <= model.lm_head.weight.numel()
