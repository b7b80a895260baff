"""What simulation costs: a distilgpt2 training step on each simulated device, against the CPU.

Both sides run in turns in one process and are timed in CPU seconds. Exits 1 when the goal is missed.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.table import Table

GOAL = 1.15
PROFILES = ("mps", "rocm", "mlu", "ocl")
BATCH, TOKENS = 2, 128


def training_step(model: Any, device: Any) -> Callable[[], float]:
    import torch

    model = copy.deepcopy(model).to(device).train()
    model.tie_weights()  # moving to a bare plug-in unties them
    # Left alone, torch picks a different implementation for each device.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    tokens = torch.randint(model.config.vocab_size, (BATCH, TOKENS)).to(device)

    def step() -> float:
        started = time.process_time()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - started

    return step


def measure(rounds: int) -> None:
    """Prints each round's ratio, for the device that this process simulates."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    device = torch.device(str(torch.accelerator.current_accelerator()), 0)
    if not hasattr(module := getattr(torch, device.type), "is_available"):
        module.is_available = lambda: False  # the optimizer asks, and stock torch.ocl cannot answer
    on_device, on_cpu = training_step(model, device), training_step(model, "cpu")
    on_device(), on_cpu()  # the first step also creates the optimizer's state
    print(*(on_device() / on_cpu() for _ in range(rounds)))


def ratios(profile: str, rounds: int) -> list[float]:
    variables = {
        "HF_ANYDEVICE_SIMULATE": profile,
        "HF_ANYDEVICE": "0",
        "OMP_NUM_THREADS": "1",
        "USE_HUB_KERNELS": "0",
    }
    command = [sys.executable, __file__, "--measure", f"--rounds={rounds}"]
    finished = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    if finished.returncode:
        sys.exit(f"the step failed on {profile}:\n{finished.stderr}")
    return [float(ratio) for ratio in finished.stdout.split()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", nargs="*", default=PROFILES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds takes a number from 1 up")
    if options.measure:
        measure(options.rounds)
        return 0
    table = Table("Profile", "Median", "Range", f"At most {GOAL}", title="Simulated step / CPU step")
    missed = False
    for profile in options.profiles:
        measured = ratios(profile, options.rounds)
        median = statistics.median(measured)
        missed |= median > GOAL
        spread = f"{min(measured):.2f} to {max(measured):.2f}"
        table.add_row(profile, f"{median:.2f}", spread, "missed" if median > GOAL else "met")
    Console().print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
