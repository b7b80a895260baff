"""What gated delta nets and Mamba 2 keep for the backward pass."""

from __future__ import annotations

import copy
import sys
from typing import Any

import pytest
import torch
import transformers
from packaging.version import Version

from . import _tiny

LENGTH = 600
_WIDTHS = {"vocab_size": _tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "use_cache": False}
_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_next": {
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 8,
        "linear_num_value_heads": 16,
        "intermediate_size": 32,
        "mlp_only_layers": [0],
        "layer_types": ["linear_attention"],
    },
    "mamba2": {"num_heads": 16, "head_dim": 4, "n_groups": 1},
}


def _step(model: Any, ids: torch.Tensor) -> tuple[list[torch.Tensor], int]:
    """The loss and the gradients, and the bytes that were kept for them."""
    kept = {}

    def note(saved: torch.Tensor) -> torch.Tensor:
        base = saved if saved._base is None else saved._base
        kept[id(base)] = base
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        loss = model(ids, labels=ids).loss
    results = [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]
    return [result.cpu() for result in results], sum(base.nbytes for base in kept.values())


@pytest.mark.fix("hybrid-scan-memory", fails_with="AssertionError: the scan keeps its tables")
@pytest.mark.parametrize(("model_type", "release"), [("qwen3_next", "4.57"), ("mamba2", "5.27")])
def test_a_deep_hybrid_model_recomputes_its_scans(
    device: torch.device, model_type: str, release: str
) -> None:
    _tiny.needs_accelerator(device)
    if Version(transformers.__version__) < Version(release):
        pytest.skip(f"needs transformers {release}")
    if {"fla", "mamba_ssm.ops.triton.ssd_combined"} & sys.modules.keys():
        pytest.skip("a kernel is installed")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_WIDTHS | _MODELS[model_type])
    reference = transformers.AutoModelForCausalLM.from_config(config)
    total = _tiny.total_memory(device) or 2**34
    ids = _tiny.tokens(1 + total // 2**35, LENGTH)
    expected, kept_whole = _step(reference, ids)

    # The first layer of a model that is too deep for the device. The others are only in its configuration.
    model = copy.deepcopy(reference).to(device)
    model.config.num_hidden_layers = depth = 2 * total // kept_whole
    if model_type == "qwen3_next":
        model.config.layer_types *= depth
    results, kept = _step(model, ids.to(device))
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-5)
    assert kept < kept_whole / 4, "the scan keeps its tables for the backward pass"
