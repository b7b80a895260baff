"""A Trainer script that names no device. Writes what it saw to FOLDER/seen.json."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

folder = Path(sys.argv[1])
rows = torch.randint(1, 32, (16, 8), generator=torch.Generator().manual_seed(0))
dataset = [{"input_ids": row, "labels": row} for row in rows]


def train(name, dropout=0.0, resume=None, **options):
    set_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "tie_word_embeddings": True}
    config = LlamaConfig(**sizes, attention_dropout=dropout, eos_token_id=None)
    schedule = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
    arguments = TrainingArguments(
        str(folder / name), per_device_train_batch_size=4, report_to=[], **schedule, **options
    )
    trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=dataset)
    trainer.train(resume and str(folder / resume))
    model = trainer.model.eval()
    prompt = rows[:1, :3].to(model.device)
    return {
        "device": model.device.type,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": model.lm_head.weight.flatten().tolist(),
        "tokens": model.generate(prompt, max_new_tokens=8, do_sample=False, use_cache=True).tolist(),
    }


def draws_after_save_and_after_load():
    accelerator = Accelerator()
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state(folder / "state")
    after_save = torch.rand(4, device=accelerator.device).tolist()
    accelerator.load_state(folder / "state")
    return after_save, torch.rand(4, device=accelerator.device).tolist()


with_dropout = {"dropout": 0.3, "gradient_checkpointing": True}
seen = {
    "cpu": train("cpu", use_cpu=True),
    "device": train("device"),
    "unbroken": train("unbroken", **with_dropout),
    "resumed": train("resumed", resume="unbroken/checkpoint-2", **with_dropout),
    "draws": draws_after_save_and_after_load(),
}
(folder / "seen.json").write_text(json.dumps(seen))
