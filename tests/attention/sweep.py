"""Packs samples into every language model that builds small, and compares each with the sample alone.

    HF_ANYDEVICE_SIMULATE=mps python tests/attention/sweep.py [TYPE...]

Prints a line of JSON for each type, and the counts last.
"""

import collections
import contextlib
import inspect
import json
import sys
import warnings
from itertools import accumulate
from unittest import mock

import torch
import transformers
from small_models import KINDS, VOCABULARY, build

import hf_anydevice
from hf_anydevice.attention import _sdpa

LENGTHS = (9, 6, 9)
TOLERANCE = 1e-3
REFUSAL = "cannot keep them apart"


def ways_to_pack(device):
    """Each way to mark samples, and whether a sample alone is given its position ids."""
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(device)
    bounds = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32).to(device)
    lengths = {"max_length_q": max(LENGTHS), "max_length_k": max(LENGTHS)}
    yield {"position_ids": positions}, True
    yield {"position_ids": positions, "attention_mask": torch.ones_like(positions)}, True
    yield {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, **lengths}, False


def alone(model, samples, with_positions):
    logits = []
    for ids in samples:
        takes_positions = with_positions and "position_ids" in inspect.signature(model.forward).parameters
        positions = (
            {"position_ids": torch.arange(ids.shape[1])[None].to(ids.device)} if takes_positions else {}
        )
        logits.append(model(input_ids=ids, **positions).logits)
    return torch.cat(logits, 1)


def differs(got, want):
    return got.shape != want.shape or not (got - want).norm() <= TOLERANCE * want.norm()


def every_input_is_long():
    return mock.patch.object(_sdpa, "_LONG", 2)


def judge(model, samples, expected):
    ways = list(ways_to_pack(model.device))
    for index, (marks, with_positions) in enumerate([*ways, ways[0]]):
        try:
            with every_input_is_long() if index == len(ways) else contextlib.nullcontext():
                packed = model(input_ids=torch.cat(samples, 1).to(model.device), **marks).logits.cpu()
        except Exception as error:
            return "refused" if REFUSAL in str(error) else f"raises {error!r:.200}"
        if differs(packed, expected[with_positions]):
            return f"leaks with {', '.join(marks)}" + " when long" * (index == len(ways))
    return "right"


def padded(model, samples):
    ids = torch.cat((samples[0], samples[2])).to(model.device)
    mask = torch.arange(LENGTHS[0]) < torch.tensor(LENGTHS[:2])[:, None]
    return model(input_ids=ids, attention_mask=mask.long().to(model.device)).logits.cpu()[mask]


def sweep(kind, model_type, device):
    """The oracle is eager attention on the CPU, where no fix acts."""
    torch.manual_seed(1)
    samples = [torch.randint(5, VOCABULARY - 8, (1, length)) for length in LENGTHS]
    try:
        eager = build(kind, model_type, "eager")
        expected = {choice: alone(eager, samples, choice) for choice in (True, False)}
        if expected[True].shape[1] != sum(LENGTHS) or differs(alone(eager, samples, True), expected[True]):
            return {"skipped": "its logits are not one a token, or do not repeat"}
        expected_padded = padded(eager, samples)
    except Exception as error:
        return {"skipped": f"{error!r:.200}"}
    verdicts = {}
    for implementation in ("sdpa", "flash_attention_2", "anydevice"):
        try:
            model = build(kind, model_type, implementation)
        except (ValueError, ImportError, KeyError, OSError):
            continue  # the model does not offer it
        model.load_state_dict(eager.state_dict())
        try:
            with every_input_is_long():
                is_like_eager = not differs(padded(model.to(device), samples), expected_padded)
        except Exception as error:
            verdicts[implementation] = f"raises unpacked: {error!r:.200}"
        else:
            verdicts[implementation] = (
                judge(model, samples, expected) if is_like_eager else "differs unpacked"
            )
    return {"eager": judge(eager.to(device), samples, expected), **verdicts}


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    hf_anydevice.register_attention()
    counts = collections.Counter()
    for kind, types in KINDS.items():
        for model_type in types:
            if model_type in sys.argv[1:] or len(sys.argv) == 1:
                verdicts = sweep(kind, model_type, hf_anydevice.device())
                print(json.dumps({"kind": kind, "type": model_type, "verdicts": verdicts}), flush=True)
                for name, verdict in verdicts.items():
                    counts[
                        f"{kind} {name}" if name == "skipped" else f"{kind} {name} {verdict.split()[0]}"
                    ] += 1
    print(json.dumps(dict(sorted(counts.items()))))


if __name__ == "__main__":
    main()
