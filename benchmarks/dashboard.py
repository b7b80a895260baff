"""How the dashboard scales: build time for 20,000 and 200,000 results, and the time that a filter takes.

A result is one test on one device. Needs Playwright and Chromium: python benchmarks/dashboard.py
"""

import random
import shutil
import statistics
import sys
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

from playwright.sync_api import sync_playwright

from anydevice_conformance import dashboard, results
from anydevice_conformance.results import Device, Environment, Kind, Outcome, Result, Status, Test

SIZES = (20_000, 200_000)
DEVICES = 4
ROUNDS = 5
SEARCHES = ("t", "test_1", "test_1234", "wrong 77", "no such test", "")
VISIBLE_PAUSE_MS = 100
# From the keystroke to the end of layout.
TIME_A_SEARCH = """text => {
    const search = document.querySelector("input");
    const start = performance.now();
    search.value = text;
    search.dispatchEvent(new Event("input", {bubbles: true}));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def write_results(size: int, folder: Path) -> list[Path]:
    chance = random.Random(0)
    passed = Outcome(Status.PASS, seconds=0.1)

    def outcome(failure_rate: float) -> Outcome:
        message = f"AssertionError: wrong by {chance.random()}\n" + "  a line of the traceback\n" * 8
        return Outcome(Status.FAIL, message, 0.1) if chance.random() < failure_rate else passed

    paths = [folder / f"{number}.json" for number in range(DEVICES)]
    for path in paths:
        tests = [
            Test(f"transformers/f{n % 80}.py::test_{n}", f"f{n % 80}", passed, outcome(0.1), outcome(0.01))
            for n in range(size // DEVICES)
        ]
        device = Device(path.stem, "mps", "made up", Kind.SIMULATED)
        environment = Environment("3.11", "Linux", {})
        results.write(
            Result(started=datetime.now(timezone.utc), device=device, environment=environment, tests=tests),
            path,
        )
    return paths


def build_seconds(paths: list[Path]) -> float:
    start = time.process_time()
    dashboard.write([results.read(path) for path in paths], paths[0].parent)
    return time.process_time() - start


def slowest_search_ms(page_path: Path) -> float:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_path.as_uri())
        rounds = [[page.evaluate(TIME_A_SEARCH, text) for text in SEARCHES] for _ in range(ROUNDS)]
    return max(map(statistics.median, zip(*rounds, strict=True)))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        inputs = [write_results(size, Path(folder, str(size))) for size in SIZES]
        rounds = [[build_seconds(paths) for paths in inputs] for _ in range(ROUNDS)]
        small, large = map(min, zip(*rounds, strict=True))
        page = inputs[-1][0].with_name("index.html")
        pause = slowest_search_ms(page)
        print(f"build: {small:.2f} s and {large:.2f} s of CPU time, ratio {large / small:.1f} (goal: 10)")
        print(f"slowest search: {pause:.0f} ms (goal: {VISIBLE_PAUSE_MS})")
    return int(large / small > 10 or pause > VISIBLE_PAUSE_MS)


if __name__ == "__main__":
    sys.exit(main())
