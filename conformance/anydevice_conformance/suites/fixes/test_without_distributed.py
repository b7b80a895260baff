"""A torch that was built without torch.distributed, as AMD's for Windows is."""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path
from typing import Any

import pytest
import torch

from .._agreement import assert_agrees
from . import _tiny

pytestmark = [
    pytest.mark.feature("availability"),
    pytest.mark.skipif(torch.distributed.is_available(), reason="is about a torch without torch.distributed"),
]
_NO_BINDINGS = "ModuleNotFoundError: No module named 'torch._C._distributed_c10d'"


def _run_anew(module: str) -> Any:
    """It may have been imported before."""
    spec: Any = importlib.import_module(module).__spec__
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    return fresh


@pytest.mark.fix("no-sharded-tensors", fails_with=_NO_BINDINGS)
@pytest.mark.usefixtures("old_trainers_can_resume")
def test_trainer_trains_saves_resumes_and_evaluates(device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        settings = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
        _tiny.trainer(_tiny.llama(), device, tmp_path, **settings).train()
        resumed = _tiny.trainer(_tiny.llama(), device, tmp_path, **settings)
        resumed.train(str(tmp_path / "checkpoint-1"))
        return resumed.evaluate()["eval_loss"], _tiny.weights(resumed.model)

    assert_agrees(program, device)


@pytest.mark.fix("generation-without-distributed", fails_with=_NO_BINDINGS, tox="line-m")
def test_seq2seq_trainer_can_be_imported_and_a_model_generates(device: torch.device) -> None:
    _run_anew("transformers.trainer_seq2seq")
    prompt = torch.ones(1, 2, dtype=torch.long, device=device)
    assert _tiny.llama().to(device).generate(prompt, min_new_tokens=1, max_new_tokens=1).shape == (1, 3)


@pytest.mark.fix("no-process-group", fails_with="AttributeError: .*no attribute 'is_initialized'")
def test_accelerate_ends_its_training() -> None:
    import accelerate

    accelerate.Accelerator().end_training()
    assert not torch.distributed.is_initialized()


@pytest.mark.fix("trl-without-distributed", fails_with=_NO_BINDINGS)
def test_trl_can_be_imported_and_finds_no_model_sharded() -> None:
    pytest.importorskip("trl", minversion="1.20")
    fresh = _run_anew("trl.models.utils")
    assert not isinstance(_tiny.llama(), fresh.FSDP)
    with pytest.raises(RuntimeError, match=r"built without torch\.distributed"):
        fresh.FSDP(_tiny.llama())


@pytest.mark.fix("trl-without-distributed")
def test_other_code_is_still_told_the_truth() -> None:
    pytest.importorskip("trl.trainer.sft_trainer")
    assert not torch.distributed.is_available()
    with pytest.raises(ImportError):
        from torch.distributed.fsdp import FullyShardedDataParallel  # noqa: F401
