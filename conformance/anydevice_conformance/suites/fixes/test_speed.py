"""What a step or a token asks of the device, counted. Each check also holds the values to the CPU's."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from packaging.version import Version

from .._agreement import CPU, assert_agrees
from ..harmless._host import HostMeter
from ..harmless._meter import Costs, Meter
from . import _tiny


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


@pytest.mark.fix("experts-decoding", fails_with="assert .* <= .*_syncs_a_token")
def test_experts_do_not_wait_while_decoding(device: torch.device) -> None:
    _needs(device, "mps", "mlu", transformers_from="5.27")
    assert _syncs_a_token(_experts(), device) <= _syncs_a_token(_tiny.llama(initializer_range=0.1), device)


@pytest.mark.fix("experts-offsets", fails_with=r"assert \d+ <= .*_grouped_mm")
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
    # One more is for the mask.
    assert meter.costs.syncs.total() <= model.config.num_hidden_layers * (1 + is_checkpointed) + 1


@pytest.mark.fix("experts-counting", fails_with="assert 'histc' not in")
def test_experts_count_without_a_histogram(device: torch.device) -> None:
    _needs(device, "mps", transformers_from="5.27")
    with Meter(device) as meter:
        assert_agrees(lambda on: _step(_experts(), on), device)
    assert "histc" not in meter.costs.operators


@pytest.mark.fix("triangular-solve", fails_with="assert 'linalg_solve_triangular' not in")
def test_a_delta_net_solves_by_products(device: torch.device) -> None:
    _needs(device, "mps", transformers_from="5.27")
    if torch.__version__ >= "2.15":
        pytest.skip("this torch has a kernel for small triangular systems")
    heads: dict[str, Any] = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "mlp_only_layers": [0, 1],
    }
    heads |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "use_cache": False}
    with Meter(device) as meter:
        assert_agrees(lambda on: _step(_small("qwen3_next", **heads), on, length=150), device)
    assert "linalg_solve_triangular" not in meter.costs.operators


@pytest.mark.fix("bounded-graph-cache", fails_with="assert 0 == True.*cache_flushes")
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
    costs = Costs()

    class Counting(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *arguments: Any, **options: Any) -> None:
            self.counting = HostMeter(device, costs).watching()
            self.counting.__enter__()

        def on_train_end(self, *arguments: Any, **options: Any) -> None:
            self.counting.__exit__(None, None, None)

    trainer.add_callback(Counting())
    trainer.train()
    assert costs.cache_flushes == is_varied
