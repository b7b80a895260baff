"""What being installed costs: at start-up, when Trainer is imported, and in a training step.

Each figure compares two sides within this run, on simulated devices. Exits 1 when a goal is missed.
"""

from __future__ import annotations

import argparse
import compileall
import json
import operator
import os
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hf_anydevice

PROFILES = ("mps", "rocm", "mlu")
PACKAGE = Path(hf_anydevice.__file__).parent
HOOK = "import {0}._boot; {0}._boot.start()\n"
# The counters are the simulator's: every kernel launched, and every wait for the device.
TRAINING_STEP = """
import json, pathlib, tempfile, torch, transformers, hf_anydevice
from anydevice_conformance.suites.fixes import _tiny

counters, marks = torch.ops.anydevice_simulator, []

class Mark(transformers.TrainerCallback):
    def on_step_end(self, *arguments, **options):
        marks.append((counters.launches(), counters.syncs()))

with tempfile.TemporaryDirectory() as folder:
    trainer = _tiny.trainer(_tiny.llama(), hf_anydevice.device(), pathlib.Path(folder), max_steps=3)
    trainer.add_callback(Mark())
    trainer.train()
print(json.dumps([after - before for before, after in zip(*marks[-2:])]))
"""

Figure = tuple[str, bool]


def start_up(rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        ours = environment_with(Path(folder, "ours"), "hf_anydevice")
        idle = environment_with(Path(folder, "idle"), "idle_package")
        seconds: dict[Path, list[float]] = {ours: [], idle: []}
        for _ in range(rounds):
            for python, times in seconds.items():
                times.append(processor_seconds(python, "pass"))
        extra = 1000 * statistics.median(a - b for a, b in zip(*seconds.values(), strict=True))
        yield f"start-up, beyond a hook that does nothing: {extra:+.2f} ms (goal: 1 ms)", extra <= 1
        count = "import sys; print(len(sys.modules))"
        modules = int(run(ours, count)) - int(run(environment_with(Path(folder, "bare"), None), count))
        yield f"modules loaded at start-up: {modules} (goal: 2)", modules <= 2


def environment_with(folder: Path, package: str | None) -> Path:
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    if package:
        (site / package).mkdir()
        (site / package / "__init__.py").touch()
        (site / package / "_boot.py").write_text("def start(): pass", encoding="utf-8")
        for module in PACKAGE.glob("*.py") if package == PACKAGE.name else ():
            shutil.copy(module, site / package)
        compileall.compile_dir(site, quiet=1)  # as pip does
        (site / f"{package}.pth").write_text(HOOK.format(package), encoding="utf-8")
        run(folder / "bin" / "python", HOOK.format(package))  # Python goes on after a hook that fails
    return folder / "bin" / "python"


def trainer_import(profile: str, rounds: int) -> Figure:
    """Both sides share one core at once: over the seconds that an import takes, a machine's speed drifts."""
    core = min(os.sched_getaffinity(0))
    code = (
        f"import os, time; os.sched_setaffinity(0, [{core}]); from transformers import Trainer; "
        "print(time.process_time(), flush=True); os._exit(0)"
    )

    def seconds(fixes: str) -> float:
        return float(run(sys.executable, code, HF_ANYDEVICE=fixes, HF_ANYDEVICE_SIMULATE=profile))

    with ThreadPoolExecutor(2) as pool:
        ratio = statistics.median(operator.truediv(*pool.map(seconds, "10")) for _ in range(rounds))
    return f"{profile}: importing Trainer, {ratio:.3f} times stock (goal: 1.03)", ratio <= 1.03


def training_step(profile: str) -> Figure:
    patched, stock = (
        json.loads(run(sys.executable, TRAINING_STEP, HF_ANYDEVICE=fixes, HF_ANYDEVICE_SIMULATE=profile))
        for fixes in "10"
    )
    counts = f"{patched[0]} operators and {patched[1]} syncs; stock, {stock[0]} and {stock[1]}"
    return f"{profile}: a Trainer step, {counts}", patched[0] <= stock[0] and patched[1] <= stock[1]


def processor_seconds(python: Path, code: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(python, code)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run(python: Path | str, code: str, **variables: str) -> str:
    """The last line that the code prints. Bytecode is cached, as it is for an installed package."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_ANYDEVICE", "PYTHONDONTWRITE"))}
    environment = {**inherited, "OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0", **variables}
    done = subprocess.run([python, "-c", code], env=environment, capture_output=True, text=True, check=True)
    return done.stdout.strip().rpartition("\n")[2]


def figures(parts: list[str], rounds: int) -> Iterator[Figure]:
    if "start-up" in parts:
        yield from start_up(40 * rounds)
    if "step" in parts:
        yield from map(training_step, PROFILES)
    if "import" in parts:
        yield from (trainer_import(profile, rounds) for profile in PROFILES)


def main() -> int:
    parts = ["start-up", "step", "import"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    missed = 0
    for text, is_met in figures(options.only or parts, options.rounds):
        print("met   " if is_met else "MISSED", text, flush=True)
        missed += not is_met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
