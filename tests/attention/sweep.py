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
from small_models import KINDS, VOCABULARY, build, rebuild

import hf_anydevice
from hf_anydevice.attention.routing import masks

LENGTHS = (9, 6, 9)
TOLERANCE = 1e-3
REFUSAL = "cannot keep them apart"


def ways_to_pack(lengths, device):
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device)
    longest = {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    # Beside a mask, positions may restart within a sample, so the packing must be stated.
    stated = {"seq_idx": (positions == 0).cumsum(1)}
    return {
        "positions": {"position_ids": positions},
        "a mask of ones": {"position_ids": positions, "attention_mask": torch.ones_like(positions), **stated},
        "bounds": {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, **longest},
    }


def logits(model, ids, **options):
    return model(input_ids=ids.to(model.device), **options).logits.cpu()


def alone(model, samples, way):
    """Each sample with its own part of the position ids and the mask."""
    named = {"position_ids", "attention_mask"}.intersection(inspect.signature(model.forward).parameters)
    marks = [ways_to_pack(ids.shape[1:], model.device)[way] for ids in samples]
    options = [{name: each[name] for name in named.intersection(each)} for each in marks]
    return torch.cat([logits(model, ids, **each) for ids, each in zip(samples, options, strict=True)], 1)


def padded(model, samples):
    mask = torch.arange(LENGTHS[0]) < torch.tensor(LENGTHS[:2])[:, None]
    return logits(model, torch.cat(samples[::2]), attention_mask=mask.long().to(model.device))[mask]


def differs(got, want):
    return got.shape != want.shape or not (got - want).norm() <= TOLERANCE * want.norm()


def as_if_long(is_long):
    """Takes the paths for long inputs, at these lengths."""
    return mock.patch.multiple(masks, _LONG=2, _SMALL_MASK=0) if is_long else contextlib.nullcontext()


def judge(model, samples, expected):
    for way, marks in ways_to_pack(LENGTHS, model.device).items():
        try:
            with as_if_long(way == "positions"):
                packed = logits(model, torch.cat(samples, 1), **marks)
            # A few implementations differ from eager without any packing.
            if differs(packed, expected[way]) and differs(packed, alone(model, samples, way)):
                return f"leaks with {way}"
        except Exception as error:
            return "refused" if REFUSAL in str(error) else f"raises {error!r:.200}"
    return "right"


def sweep(kind, model_type, device):
    """The verdict for each implementation, and notes on a padded batch. No fix acts on the CPU."""
    torch.manual_seed(1)
    samples = [torch.randint(5, VOCABULARY - 8, (1, length)) for length in LENGTHS]
    try:
        eager = build(kind, model_type, "eager")
        expected = {way: alone(eager, samples, way) for way in ways_to_pack(LENGTHS, "cpu")}
        expected_padded = padded(eager, samples)
        if expected["bounds"].shape[1] != sum(LENGTHS) or differs(padded(eager, samples), expected_padded):
            return {"skipped": "its logits are not one a token, or do not repeat"}, {}
    except Exception as error:
        return {"skipped": f"{error!r:.200}"}, {}
    verdicts, notes = {}, {}
    for implementation in ("sdpa", "flash_attention_2", "anydevice"):
        try:
            model = rebuild(eager, implementation).to(device)
        except (ValueError, ImportError, KeyError, OSError):
            continue  # the model does not offer it
        verdicts[implementation] = judge(model, samples, expected)
        try:
            with as_if_long(True):
                if differs(padded(model, samples), expected_padded):
                    notes[implementation] = "differs from eager"
        except Exception as error:
            notes[implementation] = f"raises {error!r:.200}"
    return {"eager": judge(eager.to(device), samples, expected), **verdicts}, notes


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    hf_anydevice.register_attention()
    counts = collections.Counter()
    for kind, types in KINDS.items():
        for model_type in types:
            if model_type in sys.argv[1:] or len(sys.argv) == 1:
                verdicts, notes = sweep(kind, model_type, hf_anydevice.device())
                print(
                    json.dumps({"kind": kind, "type": model_type, "verdicts": verdicts, "padded": notes}),
                    flush=True,
                )
                for name, verdict in verdicts.items():
                    counts[
                        f"{kind} {name}" if name == "skipped" else f"{kind} {name} {verdict.split()[0]}"
                    ] += 1
    print(json.dumps(dict(sorted(counts.items()))))


if __name__ == "__main__":
    main()
