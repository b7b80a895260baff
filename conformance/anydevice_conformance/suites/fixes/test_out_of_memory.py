"""What an out-of-memory error says."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest
import torch

from . import _tiny

pytestmark = pytest.mark.fix("out-of-memory-note", fails_with="MiB' in ''")


def _note(device: torch.device, failing: torch.nn.Module, run: Any) -> str:
    """`failing` asks for too much when it is called a second time."""
    _tiny.needs_accelerator(device)
    sizes = iter([1, 2**42])

    def allocate(*_: Any) -> None:
        torch.empty(next(sizes), dtype=torch.uint8, device=device)

    with pytest.raises(RuntimeError) as plain:
        torch.empty(2**42, dtype=torch.uint8, device=device)
    failing.register_forward_pre_hook(allocate)
    with pytest.raises(RuntimeError) as caught:
        run()
    assert type(caught.value) is type(plain.value)
    assert len(caught.value.args) == 1 and str(caught.value)[:20] == str(plain.value)[:20]
    (note,) = getattr(caught.value, "__notes__", [""])
    return note


@pytest.mark.parametrize(
    ("sizes", "length", "switch"),
    [
        ({"vocab_size": 20_000, "hidden_size": 8}, 32, "use_liger_kernel=True"),
        ({"hidden_size": 256, "intermediate_size": 512}, 4, "load_in_4bit=True), with LoRA"),
    ],
)
def test_training_names_the_best_switch(
    device: torch.device, tmp_path: Path, sizes: dict[str, int], length: int, switch: str
) -> None:
    trainer = _tiny.trainer(_tiny.llama(**sizes), device, tmp_path, gradient_checkpointing=True)
    trainer.train_dataset = [{"input_ids": row, "labels": row} for row in _tiny.tokens(4, length)]
    weights = sum(weight.nbytes for weight in trainer.model.parameters()) / 2**20
    note = _note(device, trainer.model.lm_head, trainer.train)
    assert f"weights {weights:.1f} MiB" in note and f"optimizer {2 * weights:.1f} MiB" in note
    assert note.splitlines()[2].endswith(switch)


def test_generation_gets_no_advice_about_training(device: torch.device) -> None:
    model, prompt = _tiny.llama().to(device).eval(), _tiny.tokens(16, 64).to(device)
    note = _note(device, model.lm_head, lambda: model.generate(prompt, min_new_tokens=3, max_new_tokens=3))
    assert "weights" in note and "load_in_4bit" in note and "checkpointing" not in note
