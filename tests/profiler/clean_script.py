"""Trainer, a loop with a loss scaler, generation and a compiled function, with nothing to mend.

With `--filter`, Trainer tests each loss for NaN, as it does by default.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

config = GPT2Config(vocab_size=256, n_embd=128, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).cuda()
texts = torch.randint(256, (14 * 4, 32))
arguments = TrainingArguments(
    "out",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    report_to=[],
    save_strategy="no",
    disable_tqdm=True,
    logging_nan_inf_filter="--filter" in sys.argv,
)
Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in texts]).train()

optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda")
for batch in texts.split(4):
    optimizer.zero_grad()
    scaler.scale(model(batch.cuda(), labels=batch.cuda()).loss).backward()
    scaler.step(optimizer)
    scaler.update()

model.eval().generate(texts[:8, :4].cuda(), max_new_tokens=14, min_new_tokens=14)

head = torch.compile(lambda hidden: model.lm_head(hidden).relu(), fullgraph=True, backend="aot_eager")
with torch._dynamo.config.patch(error_on_recompile=True):
    for _ in range(2):
        head(torch.ones(64, 128, device="cuda"))
