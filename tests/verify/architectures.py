"""Trains and generates with many small language models under the verifier. Writes what it said as JSON.

Usage: architectures.py OUTPUT [MODEL_TYPE…]. On a simulated device, where that is quick, each model
also runs unverified, and must give the same bits.
"""

import copy
import json
import os
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import hf_anydevice
from anydevice_conformance.suites.architectures import _small

DTYPES = ("float32", "float16", "bfloat16")
MODEL_TYPES = """
    apertus arcee bart biogpt blenderbot-small bloom codegen cohere cohere2 ctrl deepseek_v3 diffllama
    ernie4_5 exaone4 falcon gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
    granitemoe helium jetmoe lfm2 llama m2m_100 mamba marian mbart mistral mixtral mpt mt5 nemotron olmo
    olmo2 olmoe opt pegasus persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe rwkv smollm3 stablelm
    starcoder2 t5 xglm
"""


def build(model_type):
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    names = names | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    torch.manual_seed(0)
    model = _small.build(getattr(transformers, names[model_type]), _small.Style.NARROW)
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
    return model


def train_and_generate(model, dtype):
    device = hf_anydevice.device()
    torch.manual_seed(0)
    model = copy.deepcopy(model).to(device, getattr(torch, dtype))
    tokens, mask = torch.randint(3, 60, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    mask[0, :2] = 0
    batch = {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    results = [
        model.generate(**batch, **options),
        model.generate(**batch, **options, do_sample=True, top_p=0.9),
    ]
    optimizer = torch.optim.AdamW(model.train().parameters(), eps=1e-4)  # the default is zero in float16
    for _ in range(2):
        loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    results += [loss, *model.parameters(), torch.rand(4, device=device), torch.rand(4)]
    return [result.detach().cpu().double().nan_to_num() for result in results]


def outcome(model, dtype):
    with hf_anydevice.verify() as report:
        try:
            verified = train_and_generate(model, dtype)
        except Exception as error:
            verified = error
    faults = [f"{fault.call}: {fault.error}" for fault in report.faults]
    if isinstance(verified, Exception):
        try:
            train_and_generate(model, dtype)
        except Exception as error:
            return {"does_not_run": repr(error)[:200], "faults": faults}
        raise verified
    plain = train_and_generate(model, dtype) if "HF_ANYDEVICE_SIMULATE" in os.environ else verified
    same_bits = all(map(torch.equal, plain, verified))
    return {
        "checked": report.checked,
        "faults": faults,
        "unchecked": report.unchecked,
        "same_bits": same_bits,
    }


def main(output, *wanted):
    warnings.simplefilter("ignore")
    outcomes = {}
    for model_type in wanted or MODEL_TYPES.split():
        try:
            model = build(model_type)
        except Exception as error:
            outcomes[model_type] = {dtype: {"does_not_run": repr(error)[:200]} for dtype in DTYPES}
        else:
            outcomes[model_type] = {dtype: outcome(model, dtype) for dtype in DTYPES}
        Path(output).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
