"""What verifying adds to 200 training steps, to generation, and to memory.

Both sides run in one process, in turns. Exits 1 when a goal is missed. Without a device at hand, set
HF_ANYDEVICE_SIMULATE=mps: the added host time is then real, and the steps' own times are the CPU's.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from rich.console import Console
from rich.table import Table
from transformers import LlamaConfig, LlamaForCausalLM

import hf_anydevice
from hf_anydevice import backends
from hf_anydevice.diagnose._devices import synchronize
from hf_anydevice.diagnose._simulation import is_simulated
from hf_anydevice.diagnose.verifier.session import Verifier

DEVICE = hf_anydevice.device()
MAX_TRAINING_RATIO = 1.3
# From one length of text to four times that length. Checking every new shape would give 4.
MAX_GROWTH_OF_CHECKS = 2
# Over the bytes of the call's inputs and outputs: a copy, and one of twice the precision.
MAX_MEMORY_RATIO = 3.5

Row = tuple[str, float, float | None]


def llama(width: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4 * width}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)).to(DEVICE)


def seconds(work: Callable[[], object], verifier: Verifier | None) -> float:
    """CPU time where the device is the CPU, since other programs share it."""
    backend = backends.for_device(DEVICE)
    is_cpu = is_simulated() or (backend is not None and backend.is_software_renderer())
    clock = time.process_time if is_cpu else time.perf_counter
    with verifier.watching() if verifier else contextlib.nullcontext():
        started = clock()
        work()
        synchronize(DEVICE)
        return clock() - started


def trainer(model: Any, length: int) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, (4, length)).to(DEVICE)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_ratio(width: int, length: int, steps: int) -> float:
    model, verifier = llama(width), Verifier()
    seconds(trainer(copy.deepcopy(model), length), None)  # a driver compiles its kernels
    plain, verified = trainer(copy.deepcopy(model), length), trainer(model, length)
    times = [(seconds(plain, None), seconds(verified, verifier)) for _ in range(steps)]
    assert verifier.report.checked and not verifier.report.faults, verifier.report.text()
    return sum(pair[1] for pair in times) / sum(pair[0] for pair in times)


def generation(width: int) -> Iterator[Row]:
    model, prompt, checks = llama(width).eval(), torch.ones(1, 8, dtype=torch.long).to(DEVICE), []
    model.generate(prompt, max_new_tokens=2)
    for tokens in (128, 512):

        def generate(tokens: int = tokens) -> None:
            model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens)

        ratio = seconds(generate, verifier := Verifier()) / seconds(generate, None)
        checks.append(verifier.report.checked)
        yield f"Time of generating {tokens} tokens ({checks[-1]} calls checked)", ratio, None
    yield "Calls checked for 512 tokens, over 128", checks[1] / checks[0], MAX_GROWTH_OF_CHECKS


def peak_host_memory(work: Callable[[], object], verifier: Verifier | None) -> int:
    process, is_done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def sample() -> None:
        while not is_done.wait(0.001):
            seen.append(process.memory_info().rss)

    (sampler := threading.Thread(target=sample)).start()
    seconds(work, verifier)
    is_done.set()
    sampler.join()
    return max(seen) - seen[0]


def memory() -> Iterator[Row]:
    values = torch.randn(2**24).to(DEVICE)

    def calls() -> None:
        for operator in (torch.neg, torch.abs, torch.relu, torch.floor, torch.ceil, torch.sign):
            operator(values)

    backend, peaks = backends.for_device(DEVICE), []
    for verifier in (None, Verifier()):
        if backend:
            backend.reset_peak_memory()
        peaks.append((peak_host_memory(calls, verifier), backend and backend.peak_memory()))
    (plain_host, plain_device), (host, device) = peaks
    ratio = (host - plain_host) / (2 * values.nbytes)
    yield "Host memory added to six calls, over one call's tensors", ratio, MAX_MEMORY_RATIO
    if device and plain_device:
        yield "Peak device memory", device / plain_device, 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="of the two-layer Llama")
    parser.add_argument("--length", type=int, default=64, help="tokens in each of 4 samples")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if DEVICE.type == "cpu":
        parser.error("there is no device here. Set HF_ANYDEVICE_SIMULATE=mps.")
    steps, width = options.steps, options.width
    rows = [
        *memory(),
        (
            f"Time of {steps} steps, {width} wide",
            training_ratio(width, options.length, steps),
            MAX_TRAINING_RATIO,
        ),
        (f"Time of {steps} steps, 16 wide: only the calls cost", training_ratio(16, 8, steps), None),
        *generation(width),
    ]
    table = Table(
        "Verified, over plain", "Ratio", "At most", title="simulated " * is_simulated() + DEVICE.type
    )
    for name, ratio, goal in rows:
        table.add_row(name, f"{ratio:.3g}", f"{goal or ''}", style="bold" if goal and ratio > goal else "")
    Console().print(table)
    return any(goal and ratio > goal for _, ratio, goal in rows)


if __name__ == "__main__":
    sys.exit(main())
