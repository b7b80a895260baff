"""Trains with dropout twice. On a Mac, checkpointing leaves the weights the same only if the fixes are on."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def train(checkpointing):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=64))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 16))]
    settings = TrainingArguments(
        "trained",
        max_steps=2,
        optim="sgd",
        learning_rate=1.0,
        gradient_checkpointing=checkpointing,
        save_strategy="no",
        report_to=[],
    )
    Trainer(model, settings, train_dataset=samples).train()
    return torch.nn.utils.parameters_to_vector(model.parameters())


plain, checkpointed = train(False), train(True)
print(plain.device.type, "same" if torch.allclose(plain, checkpointed, atol=1e-6) else "different")
