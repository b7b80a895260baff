"""Makes users' calls on a faulty device, with each erratum on and then off, and prints what came of them.

python on_device.py '{"names": [...], ...}'
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import planted
import platformdirs
import torch
from calls import CALLS
from torch.utils._pytree import tree_leaves

import hf_anydevice
from hf_anydevice.errata import limits, switch
from hf_anydevice.ops.trials import machine


def results(call, device):
    torch.manual_seed(0)
    return call(device)


def why_wrong(call, device):
    """Empty if all was right."""
    try:
        found = results(call, device)
        if isinstance(found, bool):
            return "" if found else "the call's own check failed"
        expected = tree_leaves(results(call, torch.device("cpu")))
        for place, (got, wanted) in enumerate(zip(tree_leaves(found), expected, strict=True)):
            share = 0.03 if wanted.element_size() == 2 else 0.001
            room = (
                share * wanted.detach().nan_to_num(0, 0, 0).abs().max() if wanted.is_floating_point() else 0
            )
            torch.testing.assert_close(
                got.contiguous().cpu(),
                wanted,
                rtol=0,
                atol=float(room),
                msg=lambda text, n=place: f"{n}: {text}",
            )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def main(names, fatal=(), shrink=1, pretend=None):
    for name in ("INT32", "UINT32", "SORTED_COLUMNS", "NORMALIZED_ROWS"):
        setattr(limits, name, getattr(limits, name) // shrink)
    if pretend:  # a release or a system that cannot be simulated
        describe = machine.describe
        machine.describe = lambda *arguments: describe(*arguments)._replace(**pretend)
    planted.plant(names)
    said = []
    logging.getLogger("hf_anydevice").addFilter(lambda record: said.append(record.getMessage()))
    device = torch.empty(0, device=hf_anydevice.device()).device
    [watch] = switch.watches.values()
    everything, outcomes = watch.errata, {}
    for name in names:
        outcomes[name] = outcome = {"on": why_wrong(CALLS[name], device)}
        outcome["notices"] = sum(f"erratum {name} " in message for message in said)
        if name not in fatal:
            watch.errata = [erratum for erratum in everything if erratum.name != name]
            watch.guard()
            outcome["off"] = why_wrong(CALLS[name], device)
            watch.errata = everything
            watch.guard()
    for erratum, state in watch.examine(device).items():
        outcomes.get(erratum.name, {})["state"] = state.value
    print(json.dumps(outcomes))


if __name__ == "__main__":
    # The probes must really run, and what they find of a planted fault must not reach other tests.
    with tempfile.TemporaryDirectory() as cache:
        platformdirs.user_cache_path = lambda _: Path(cache)
        main(**json.loads(sys.argv[1]))
