"""Trains without dropout for the loss, then with it, unbroken and resumed. Rank 0 prints what came of it."""

import json
import os
from pathlib import Path

import torch
from accelerate import Accelerator

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny

device, ranks = hf_anydevice.device(), int(os.environ.get("WORLD_SIZE", 1))
# The whole data set in each step, so that the order of samples cannot matter.
plain = _tiny.trainer(
    _tiny.llama(), device, Path("plain"), per_device_train_batch_size=16 // ranks, optim="sgd"
)
plain.args.learning_rate, plain.args.max_steps = 0.5, 3
plain.train()
with torch.no_grad():
    tokens = _tiny.tokens(16).to(plain.args.device)
    loss = plain.model(tokens, labels=tokens).loss.item()

settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
unbroken, resumed = _tiny.gpt2(), _tiny.gpt2()
_tiny.trainer(unbroken, device, Path(f"unbroken-{ranks}"), **settings).train()
_tiny.trainer(resumed, device, Path(f"resumed-{ranks}"), **settings).train(f"unbroken-{ranks}/checkpoint-2")

accelerator = Accelerator()
torch.manual_seed(accelerator.process_index)
accelerator.save_state(f"state-{ranks}")
first = torch.rand(4, device=accelerator.device)
accelerator.wait_for_everyone()
accelerator.load_state(f"state-{ranks}")
assert torch.equal(first, torch.rand(4, device=accelerator.device))
assert torch.equal(_tiny.weights(unbroken), _tiny.weights(resumed))
if accelerator.is_main_process:
    Path("result.json").write_text(json.dumps({"loss": loss, "ranks": accelerator.num_processes}))
