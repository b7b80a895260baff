"""Loads what makers.py wrote, and prints figures as JSON: `python on_simulated_mps.py TASK FOLDER`."""

import json
import sys
from pathlib import Path

import torch
from makers import source
from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig


def load(folder, device="mps", **options):
    options |= {"gguf_file": "model.gguf"} if (folder / "model.gguf").exists() else {}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device, **options)


@torch.no_grad()
def compare(root):
    figures = {}
    for path in sorted(root.rglob("expected.pt")):
        expected, model = torch.load(path), load(path.parent)
        want = expected["logits"]
        got = model(expected["tokens"].to("mps")).logits[:, -want.shape[1] :].cpu()
        divergence = (want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean()
        figures[str(path.parent.relative_to(root))] = {
            "error": ((got - want).norm() / want.norm()).item(),
            "divergence": divergence.item(),
            "is_packed": any(not one.is_floating_point() for one in model.buffers()),
        }
    return figures


def save_again(folder):
    load(folder).save_pretrained(folder.with_name("again"))


def tune(folder):
    """The loss of each step: packed on the device, and expanded on the CPU."""
    import datasets
    import peft
    import trl

    pairs = [("France", "Paris"), ("Peru", "Lima"), ("Kenya", "Nairobi"), ("Nepal", "Kathmandu")]
    data = datasets.Dataset.from_dict({"text": [f"Where does {a} govern from? From {b}." for a, b in pairs]})
    losses = {}
    for side, device in (("packed", "mps"), ("expanded", "cpu")):
        expanding = {"quantization_config": GgufConfig(dequantize=True)} if side == "expanded" else {}
        model = load(folder, device, **expanding)
        torch.manual_seed(0)
        settings = {
            "max_steps": 6,
            "learning_rate": 1e-3,
            "logging_steps": 1,
            "save_strategy": "no",
            "bf16": False,
        }
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(str(folder / "tuned"), use_cpu=device == "cpu", **settings),
            train_dataset=data,
            processing_class=AutoTokenizer.from_pretrained(source()),
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train()
        losses[side] = [step["loss"] for step in trainer.state.log_history if "loss" in step]
        losses[f"{side}_bytes"] = model.get_memory_footprint()
    return losses


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
