"""How soon the dashboard opens and answers, with 50 made-up runs of 4,000 tests.

Needs Playwright and Chromium: python benchmarks/dashboard.py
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

from anydevice_conformance import dashboard
from anydevice_conformance.results import Device, Environment, Kind, Outcome, Result, Status, Test

RUNS, TESTS, ROUNDS = 50, 4_000, 5
OPEN_MS, SEARCH_MS = 2_000, 200
NAMES = (
    "architectures/test_models.py::test_matches_the_cpu[family{}]",
    "kernels/test_operators.py::test_an_operator_is_right[operator{}]",
    "harmless/test_programs.py::test_no_harm[training-llama-{}]",
    "fixes/test_rng.py::test_trainer_resumes_bit_for_bit[{}]",
)
SEARCHES = (
    "t",
    "can I resume training on my M2 Max?",
    "fine-tuning llama",
    "trainng",
    "family1200",
    "AssertionError: wrong by 0.77",
    "no such words at all in any of these tests",
    "",
)
# From the start of loading to the first frame that holds the answer.
TIME_THE_OPENING = """() => new Promise(done => requestAnimationFrame(() => setTimeout(() => {
    done(document.querySelector("tr.group") && performance.now());
})))"""
# From the keystroke to the end of layout.
TIME_A_SEARCH = """text => {
    const search = document.querySelector("input");
    const start = performance.now();
    search.value = text;
    search.dispatchEvent(new Event("input", {bubbles: true}));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def made_up_run(number: int) -> Result:
    """A tenth of the tests fail on stock, each with a message of its own."""
    chance = random.Random(number)
    passed = Outcome(Status.PASS, seconds=0.1)

    def outcome(failure_rate: float) -> Outcome:
        message = f"AssertionError: wrong by {chance.random()}\n" + "  a line of the traceback\n" * 20
        return Outcome(Status.FAIL, message, 0.1) if chance.random() < failure_rate else passed

    tests = [
        Test(NAMES[n % len(NAMES)].format(n), f"feature {n % 80}", passed, outcome(0.1), outcome(0.01))
        for n in range(TESTS)
    ]
    return Result(
        started=datetime.now(timezone.utc),
        device=Device("mps", "mps", f"Apple M{1 + number % 5} Max", Kind.HARDWARE),
        environment=Environment("3.11", "Darwin 15.2 arm64", {"torch": f"2.{number // 5}.0"}),
        tests=tests,
    )


def main() -> int:
    runs = [made_up_run(number) for number in range(RUNS)]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        start = time.process_time()
        path = dashboard.write(runs, Path(folder))
        print(f"built in {time.process_time() - start:.1f} s of CPU time, {path.stat().st_size / 1e6:.0f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        openings, searches = [], []
        for _ in range(ROUNDS):
            with browser.new_page() as page:
                page.goto(path.as_uri())
                openings.append(page.evaluate(TIME_THE_OPENING))
                searches.append([page.evaluate(TIME_A_SEARCH, text) for text in SEARCHES])
    opening, search = statistics.median(openings), max(map(statistics.median, zip(*searches, strict=True)))
    print(f"opens in {opening:.0f} ms (goal: {OPEN_MS})\nslowest search: {search:.0f} ms (goal: {SEARCH_MS})")
    return int(opening > OPEN_MS or search > SEARCH_MS)


if __name__ == "__main__":
    sys.exit(main())
