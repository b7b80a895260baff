"""Random state: checkpointing replays it, and a resume restores it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import synchronize_rng_states
from torch.utils.checkpoint import checkpoint

from . import _tiny

pytestmark = pytest.mark.usefixtures("old_trainers_can_resume")


@pytest.mark.fix("checkpoint-rng", fails_with="where False = <built-in method equal")
@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
def test_checkpointing_recomputes_with_the_same_dropout(device: torch.device, reentrant: bool) -> None:
    def block(values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.dropout(values, 0.5) * values

    values = torch.ones(256, device=device, requires_grad=True)
    output = checkpoint(block, values, use_reentrant=reentrant)
    output.sum().backward()
    assert values.grad is not None
    assert torch.equal(values.grad.cpu(), 2 * output.detach().cpu())


def _resumed_and_unbroken(
    build: Any, device: torch.device, folder: Path
) -> tuple[torch.Tensor, torch.Tensor]:
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
    unbroken, resumed = build(), build()
    _tiny.trainer(unbroken, device, folder / "unbroken", **settings).train()
    _tiny.trainer(resumed, device, folder / "resumed", **settings).train(
        str(folder / "unbroken/checkpoint-2")
    )
    return _tiny.weights(resumed), _tiny.weights(unbroken)


@pytest.mark.fix("trainer-resume-rng", fails_with="where False = <built-in method equal")
def test_trainer_resumes_bit_for_bit(device: torch.device, tmp_path: Path) -> None:
    assert torch.equal(*_resumed_and_unbroken(_tiny.gpt2, device, tmp_path))


@pytest.mark.fix("trainer-resume-cards", fails_with="where False = <built-in method equal")
def test_trainer_resumes_bit_for_bit_on_two_cards(device: torch.device, tmp_path: Path) -> None:
    from accelerate import dispatch_model

    _tiny.needs_two_cards(device)
    first = dict.fromkeys(["transformer.wte", "transformer.wpe", "transformer.drop", "transformer.h.0"], 0)
    placement = first | dict.fromkeys(["transformer.h.1", "transformer.ln_f", "lm_head"], 1)

    def build() -> Any:
        return dispatch_model(_tiny.gpt2(tie_word_embeddings=False), placement)

    assert torch.equal(*_resumed_and_unbroken(build, device, tmp_path))


@pytest.mark.fix("accelerator-resume-rng", fails_with="where False = <built-in method equal", tox="line-m")
def test_accelerator_restores_the_generator(device: torch.device, tmp_path: Path) -> None:
    accelerator = Accelerator(cpu=device.type == "cpu")
    assert accelerator.device.type == device.type
    accelerator.save_state(str(tmp_path))
    first = torch.rand(8, device=device).cpu()
    accelerator.load_state(str(tmp_path))
    assert torch.equal(torch.rand(8, device=device).cpu(), first)


@pytest.mark.fix("synchronize-rng", fails_with="ValueError: .*not a valid RNGType", tox="line-m")
def test_the_device_can_be_named_in_rng_types(device: torch.device) -> None:
    _tiny.needs_accelerator(device)
    Accelerator()
    generator = torch.Generator().manual_seed(3)
    before = generator.get_state()
    synchronize_rng_states([device.type, "generator"], generator)
    assert torch.equal(generator.get_state(), before)
