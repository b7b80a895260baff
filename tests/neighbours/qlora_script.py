"""The common QLoRA recipe on a pretrained model. Prints each step's loss, and where the weights are."""

import json
import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
on_cpu = sys.argv[1] == "cpu"
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
model = AutoModelForCausalLM.from_pretrained(
    MODEL, quantization_config=four_bits, dtype=torch.float32, device_map="cpu" if on_cpu else None
)
torch.manual_seed(0)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
sums = [
    {
        "prompt": f"Shop {n} sold {3 * n + 2} pears on Monday and {n + 7} on Tuesday. How many did it sell?",
        "completion": f" It sold {3 * n + 2} + {n + 7} = {4 * n + 9} pears in all.",
    }
    for n in range(40)
]
with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        max_steps=10,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=5e-4,
        optim="paged_adamw_8bit",
        use_liger_kernel=not on_cpu,
        activation_offloading=not on_cpu,
        use_cpu=on_cpu,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(sums))
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(json.dumps({"losses": losses, "places": sorted({weight.device.type for weight in model.parameters()})}))
