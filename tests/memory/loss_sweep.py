"""Each language model that builds small, with and without `use_liger_kernel`. Prints the verdicts as JSON."""

import collections
import json
import sys
import tempfile
from pathlib import Path

import torch

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny
from hf_anydevice.memory.loss import deferred, head

sys.path.insert(0, str(Path(__file__).parents[1] / "attention"))
import small_models

DEVICE = hf_anydevice.device()
TOKENS = _tiny.tokens(2, 12).to(DEVICE)
LABELS = TOKENS.masked_fill(TOKENS < 12, -100)
events = []


def record(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (events.append(name), original(*arguments))[1])


def step(model, folder, is_on):
    trainer = _tiny.trainer(model, DEVICE, folder, use_liger_kernel=is_on)
    torch.manual_seed(0)
    with trainer.compute_loss_context_manager():
        loss = trainer.compute_loss(model, {"input_ids": TOKENS, "labels": LABELS})
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return loss, torch.autograd.grad(loss, weights, allow_unused=True)


def verdict(kind, name, folder):
    try:
        model = small_models.build(kind, name, depth=2).to(DEVICE)
        expected = step(model, folder, False)
    except Exception:
        return "not run"
    events.clear()
    try:
        torch.testing.assert_close(step(model, folder, True), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except Exception as error:
        print(name, repr(error), file=sys.stderr)
        return "wrong"
    return "chunked" if set(events) == {"_loss"} else "whole"


head.rows_at_a_time = lambda *_: 5
record(deferred.DeferredLogits, "_loss")
record(deferred.DeferredLogits, "_computed")
verdicts = collections.defaultdict(list)
with tempfile.TemporaryDirectory() as folder:
    for kind, names in small_models.KINDS.items():
        for name in names:
            verdicts[f"{kind} {verdict(kind, name, folder)}"].append(name)
print(json.dumps(verdicts))
