"""The model, and the step that is timed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ..._messages import UsageError
from .results import Case, Plan


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    # Returns numbers that are finite if the step went well.
    step: Callable[[], torch.Tensor]
    tokens: int


def load(plan: Plan) -> Any:
    """The model on the CPU in float32. No code from its repository is run."""
    try:
        config = transformers.AutoConfig.from_pretrained(plan.model, trust_remote_code=False)
        family = _family(config, plan.model)
        positions = getattr(config, "max_position_embeddings", None) or 0
        if 0 < positions < plan.length:
            raise UsageError(f"{plan.model} takes at most {positions} tokens. Give a smaller --length.")
        return family.from_pretrained(plan.model, trust_remote_code=False).float()
    except UsageError:
        raise
    except Exception as error:  # the Hub client, safetensors and each model raise their own kinds
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"cannot load {plan.model!r}: {reason}. --model takes a name on the Hub, or a folder. "
            "`--task packed` needs no model."
        ) from None


def _family(config: Any, name: str) -> Any:
    kind = type(config)
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    raise UsageError(
        f"{name} is a {config.model_type} model, and bench runs language models: causal, masked or "
        "sequence-to-sequence."
    )


def prepare(original: Any, case: Case, length: int) -> Workload:
    """Each case gets a copy of the model, so it starts from the same weights and counts only its memory."""
    vocabulary = original.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (case.batch_size, length), generator=torch.Generator().manual_seed(0))
    build = _training if case.task == "train" else _generation
    return build(copy.deepcopy(original), tokens, torch.device(case.device), getattr(torch, case.dtype))


def _training(model: Any, tokens: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Workload:
    """As Trainer does it: AdamW on float32 weights, with autocast for a half dtype."""
    model, tokens = model.to(device).train(), tokens.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    # With the usual scale, the first steps would overflow, skip the optimizer, and seem fast.
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0) if dtype == torch.float16 else None

    def step() -> torch.Tensor:
        with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype):
            loss = model(input_ids=tokens, labels=tokens).loss
        if scaler is None:
            loss.backward()
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return Workload(model, step, tokens.numel())


def _generation(model: Any, tokens: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Workload:
    """Greedy, with weights in the dtype, and with no end token: every case must write as much."""
    model = model.to(dtype).to(device).eval()
    new_tokens = tokens.shape[1] // 2
    prompt = tokens[:, new_tokens:].to(device)
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=new_tokens,
        decoder_start_token_id=model.generation_config.decoder_start_token_id,
        bos_token_id=model.generation_config.bos_token_id,
        pad_token_id=0,
        eos_token_id=[],
        return_dict_in_generate=True,
        output_logits=True,
    )

    def step() -> torch.Tensor:
        return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt)).logits[-1]

    return Workload(model, step, new_tokens * len(prompt))
