"""What a step or a token asks of the device, counted. Each check also holds the values to the CPU's."""

from __future__ import annotations

import copy
import importlib
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from packaging.version import Version

from .._agreement import CPU, assert_agrees, noise
from ..harmless._meter import Meter
from . import _tiny

_LLAMA = "transformers.models.llama.modeling_llama"


def _needs(device: torch.device, *kinds: str, transformers_from: str = "4", torch_from: str = "2") -> None:
    if device == CPU or (kinds and device.type not in kinds):
        pytest.skip("no measurement shows that this is slow on this device")
    if Version(transformers.__version__) < Version(transformers_from) or torch.__version__ < torch_from:
        pytest.skip(f"needs transformers {transformers_from} and torch {torch_from}")


def _small(kind: str, **sizes: Any) -> Any:
    torch.manual_seed(0)
    sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, vocab_size=_tiny.VOCABULARY, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def _experts() -> Any:
    return _small("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


def _step(model: Any, device: torch.device, length: int = 8) -> Any:
    ids = _tiny.tokens(2, length).to(device)
    loss = model.to(device)(ids, labels=ids).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def _padded(device: torch.device, has_padding: bool = True) -> Any:
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[0, :3] = int(not has_padding)
    return transformers.BatchEncoding({"input_ids": _tiny.tokens(2), "attention_mask": mask}).to(device)


def _syncs_a_token(model: Any, device: torch.device) -> float:
    expected = model.eval().generate(**_padded(CPU), max_new_tokens=9, pad_token_id=0, eos_token_id=-1)
    model.to(device)
    counts = []
    for tokens in (3, 9):
        with Meter(device) as meter:
            written = model.generate(
                **_padded(device), max_new_tokens=tokens, pad_token_id=0, eos_token_id=-1
            )
        counts.append(meter.costs.syncs.total())
    assert written.tolist() == expected.tolist()
    return (counts[1] - counts[0]) / 6


@pytest.mark.fix("unread-loss")
def test_trainer_filters_its_log_without_reading_the_loss(device: torch.device, tmp_path: Path) -> None:
    _needs(device, "mps", "cuda", "mlu")
    meter, seen = Meter(device), []

    class Counting(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            seen.append(meter.costs.syncs["_local_scalar_dense"])

    def logged(device: torch.device) -> list[float]:
        importlib.import_module("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
        model, spoilers = _tiny.llama(), iter([0, 0, torch.nan, 0, torch.inf, 0])
        model.register_forward_hook(lambda _, __, out: out.__setitem__("loss", out.loss + next(spoilers)))
        model.config._attn_implementation = "eager"
        trainer = _tiny.trainer(model, device, tmp_path, max_steps=6, logging_steps=6)
        trainer.add_callback(Counting())
        trainer.train_dataset = [{**row, "attention_mask": torch.ones(8)} for row in trainer.train_dataset]
        with meter:
            trainer.train()
        return [trainer.state.log_history[0]["loss"], trainer.state.log_history[-1]["train_loss"]]

    assert logged(CPU) == pytest.approx(logged(device), rel=1e-4)
    assert seen[-1] == seen[-5]


@pytest.mark.fix("unread-masks")
@pytest.mark.parametrize("has_padding", [False, True])
def test_a_mask_from_the_host_is_not_read_back(has_padding: bool, device: torch.device) -> None:
    _needs(device, transformers_from="4.53")
    model = _tiny.llama()
    expected = model(**_padded(CPU, has_padding)).logits[:, 3:]
    model.to(device)(**_padded(device, has_padding))  # the first call may probe the device
    batch = _padded(device, has_padding)
    with Meter(device) as meter:
        logits = model(**batch).logits
    torch.testing.assert_close(logits[:, 3:].cpu(), expected, rtol=1e-4, atol=1e-4)
    assert not meter.costs.syncs


@pytest.mark.fix("unread-masks")
def test_a_mask_that_is_changed_on_the_device_is_heeded(device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        batch = _padded(device, has_padding=False)
        batch["attention_mask"][0, :3].zero_()
        return _tiny.llama().to(device)(**batch).logits[:, 3:]

    assert_agrees(program, device)


@pytest.mark.fix("unread-masks")
def test_generation_waits_once_a_token(device: torch.device) -> None:
    _needs(device, transformers_from="5.27")
    assert _syncs_a_token(_tiny.llama(initializer_range=0.1), device) <= 1


@pytest.mark.fix("experts-decoding")
def test_experts_do_not_wait_while_decoding(device: torch.device) -> None:
    _needs(device, "mps", "mlu", transformers_from="5.27")
    assert _syncs_a_token(_experts(), device) <= 2


@pytest.mark.fix("experts-offsets")
@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_experts_wait_once_a_layer_in_training(is_checkpointed: bool, device: torch.device) -> None:
    _needs(device, "mps", transformers_from="5.27", torch_from="2.9")
    model = _experts().train()
    model.set_experts_implementation("grouped_mm")
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    assert_agrees(lambda on: _step(copy.deepcopy(model), on), device)
    with Meter(device) as meter:
        _step(model, device)
    # One more is for the mask, which another fix spares.
    assert meter.costs.syncs.total() <= model.config.num_hidden_layers * (1 + is_checkpointed) + 1


@pytest.mark.fix("experts-counting")
def test_experts_count_without_a_histogram(device: torch.device) -> None:
    _needs(device, "mps", transformers_from="5.27")
    with Meter(device) as meter:
        assert_agrees(lambda on: _step(_experts(), on), device)
    assert "histc" not in meter.costs.operators


@pytest.mark.fix("triangular-solve")
def test_a_delta_net_solves_by_products(device: torch.device) -> None:
    _needs(device, "mps", transformers_from="5.27")
    heads: dict[str, Any] = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "mlp_only_layers": [0, 1],
    }
    heads |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "use_cache": False}
    with Meter(device) as meter:
        assert_agrees(lambda on: _step(_small("qwen3_next", **heads), on, length=150), device)
    assert "linalg_solve_triangular" not in meter.costs.operators


@pytest.mark.fix("fused-norms")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_norm_is_one_kernel(dtype: torch.dtype, device: torch.device) -> None:
    _needs(device, "mps", torch_from="2.9")
    layer = importlib.import_module(_LLAMA).LlamaRMSNorm(16)
    layer.weight.data = noise(16)

    def program(device: torch.device) -> Any:
        placed, x = copy.deepcopy(layer).to(device, dtype), noise(3, 16).to(device, dtype).requires_grad_()
        return (output := placed(x)), torch.autograd.grad(output.float().sin().sum(), (x, placed.weight))

    assert_agrees(program, device, 1e-5 if dtype == torch.float32 else 5e-3)
    layer, x = layer.to(device, dtype), noise(3, 16).to(device, dtype)
    with torch.no_grad(), Meter(device) as meter:
        layer(x)
    assert meter.costs.operators.total() <= 2


@pytest.mark.fix("rolled-rotary")
def test_rotary_embeddings_take_no_slices(device: torch.device) -> None:
    _needs(device, "mps")
    turn = importlib.import_module(_LLAMA).apply_rotary_pos_emb
    parts = *noise(2, 1, 2, 5, 8).half(), *noise(2, 1, 5, 8, seed=1).half()
    placed = [part.to(device) for part in parts]
    with Meter(device) as meter:
        turned = turn(*placed)
    torch.testing.assert_close([one.cpu() for one in turned], list(turn(*parts)), rtol=0, atol=2e-3)
    assert "slice" not in meter.costs.operators


@pytest.mark.fix("stacked-clipping")
def test_clipping_takes_few_calls(device: torch.device) -> None:
    _needs(device, "mps", torch_from="2.6")

    def program(device: torch.device) -> Any:
        weights = [torch.nn.Parameter(torch.zeros(4, 3, device=device)) for _ in range(40)]
        for seed, weight in enumerate(weights):
            weight.grad = noise(4, 3, seed=seed).to(device)
        held: Any = [weight.grad for weight in weights]
        alias = held[0].view(-1)
        with meter:
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        return norm, held, alias

    meter = Meter(device)
    assert_agrees(program, device, 1e-5)
    assert meter.costs.operators.total() <= 20


@pytest.mark.fix("bounded-graph-cache")
@pytest.mark.parametrize("is_varied", [False, True])
def test_graphs_are_dropped_only_when_shapes_pile_up(
    is_varied: bool, device: torch.device, tmp_path: Path
) -> None:
    _needs(device, "mps", torch_from="2.13")
    steps = max(48, int((_tiny.total_memory(device) or 0) / 120e6))
    model = _tiny.llama(num_hidden_layers=1)
    trainer = _tiny.trainer(model, device, tmp_path, max_steps=steps, per_device_train_batch_size=1)
    rows = [_tiny.tokens(1, 2 + (step if is_varied else step % 8))[0] for step in range(steps)]
    trainer.train_dataset = [{"input_ids": row, "labels": row} for row in rows]
    meter = Meter(device)

    class Counting(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *arguments: Any, **options: Any) -> None:
            self.counting = meter.runtime_calls()
            self.counting.__enter__()

        def on_train_end(self, *arguments: Any, **options: Any) -> None:
            self.counting.__exit__(None, None, None)

    trainer.add_callback(Counting())
    trainer.train()
    assert meter.costs.cache_flushes == is_varied
