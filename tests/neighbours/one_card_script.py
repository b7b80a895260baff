"""Trains, saves, resumes and evaluates with trl and LoRA, and uses the rest of our package."""

# First, so that torch arrives while one of trl's modules is running.
from trl import get_peft_config  # noqa: F401

# isort: split
import copy
import importlib
import pkgutil
import sys

import datasets
import peft
import torch
import trl

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny

TEXTS = [" ".join(f"w{token}" for token in row) + " " for row in _tiny.tokens(12).clamp(min=3).tolist()]
PROMPTS = {"prompt": TEXTS[:4]}
CASES = {
    "SFT": ({"text": TEXTS}, {"activation_offloading": True, "packing": True}, {}),
    "DPO": (PROMPTS | {"chosen": TEXTS[4:8], "rejected": TEXTS[8:]}, {}, {}),
    "GRPO": (
        PROMPTS,
        {"max_completion_length": 4, "num_generations": 2, "beta": 0.1},
        {"reward_funcs": lambda completions, **others: [float(len(text)) for text in completions]},
    ),
    "Distillation": (
        {"prompt": [[{"role": "user", "content": text}] for text in TEXTS]},
        {"max_completion_length": 4},
        {"teacher_model": _tiny.llama(initializer_range=0.3)},
    ),
}
tokenizer = _tiny.tokenizer()
tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
tokenizer.save_pretrained("model")
_tiny.llama(initializer_range=0.1, pad_token_id=0).save_pretrained("model")


def trained(kind, checkpoint=None):
    columns, settings, given = CASES[kind]
    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    data = datasets.Dataset.from_dict(columns)
    torch.manual_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        "model",
        args=getattr(trl, f"{kind}Config")(kind, report_to=[], disable_tqdm=True, **steps, **settings),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False),
        **copy.deepcopy(given),
    )
    before = _tiny.weights(trainer.model)
    trainer.train(checkpoint)
    assert trainer.model.device.type == "cuda"
    assert torch.tensor(trainer.evaluate()["eval_loss"]).isfinite()
    after = _tiny.weights(trainer.model)
    assert not torch.equal(before, after)
    trainer.accelerator.end_training()
    return after


for kind in CASES:
    torch.testing.assert_close(trained(kind), trained(kind, f"{kind}/checkpoint-1"), msg=kind)

for module in pkgutil.walk_packages(trl.trainer.__path__, "trl.trainer."):
    importlib.import_module(module.name)
for module in pkgutil.walk_packages(hf_anydevice.__path__, "hf_anydevice."):
    # The one is loaded only where there is a torch.distributed, and the kernels need their compilers.
    if not module.name.endswith(("._staged_group", ".__main__")) and ".kernels." not in module.name:
        importlib.import_module(module.name)
assert "failed" not in {status.state for status in hf_anydevice.status()}

model, tokens = _tiny.llama().cuda(), _tiny.tokens().cuda()
with hf_anydevice.verify():
    expected = model(tokens).logits
torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(tokens).logits, expected)

datasets.Dataset.from_dict({"text": TEXTS}).to_json("data/train.json")
options = (
    "--model_name_or_path model --dataset_name data --output_dir by_command --max_steps 1 --report_to none"
)
sys.argv = ["trl", "sft", *options.split()]
importlib.import_module("trl.cli.main").main()
