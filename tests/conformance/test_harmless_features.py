"""At least one case of every feature of the suite `harmless`. The whole suite is among the slow tests."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from anydevice_conformance.runner import catalogue
from anydevice_conformance.suites.harmless._cases import CASES
from interpreters import run
from stored_passes import assert_still_pass

FEATURES = sorted({case.feature for case in CASES})
# For each machine: what is simulated, and the features that run on it.
MACHINES = {
    # Small enough that a mask of 4096 tokens counts as large.
    "mps": ("mps,memory=2GiB", FEATURES),
    # Stock fails the first of these on a Mac, which leaves nothing to harm.
    "mlu": ("mlu", ["float64_writes", "remote_code", "remote_unused_cuda_call", "training", "generate"]),
    "rocm": ("rocm", ["inference_mode"]),
}
FURTHER_CASES = {
    "training-bert-padded-short",
    "inference_mode-bert-full-short",
    "generate-gpt_oss-padded-short",
    "two_segments-bert-full-short",
    "checkpointed_dropout-gpt2-full-short",
    "forward_mode-sdpa-full-long",
    "pre_hooks-mistral-padded-long",
}


def cases_of(feature):
    """Its first case, whose model is often plain torch, and a padded batch through a Llama."""
    cases = [case for case in CASES if case.feature == feature]
    llamas = [case for case in cases if case.family.startswith("llama") and case.is_padded]
    return [case.name for case in cases if case in (cases[0], *llamas[:1]) or case.name in FURTHER_CASES]


def outcomes_on(machine, folder):
    """Without the command, whose CPU and stock runs would only start and skip."""
    simulated, features = MACHINES[machine]
    chosen = [f"test_no_harm[{name}]" for feature in features for name in cases_of(feature)]
    [part] = catalogue.prepare("harmless", {}, " or ".join(chosen), ())
    settings, report = Path(catalogue.__file__).with_name("pytest.ini"), folder / "report.xml"
    run(
        *("-m", "pytest", "-c", settings, f"--junitxml={report}", *part.pytest_arguments()),
        simulate=simulated,
        status=None,
        cwd=folder,
        ANYDEVICE_CONFORMANCE_DEVICE=simulated.partition(",")[0].replace("rocm", "cuda"),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    for test in ElementTree.parse(report).iter("testcase"):
        name = f"{test.get('name').removeprefix('test_no_harm[').removesuffix(']')} on {machine}"
        yield name, f"{test[0].tag}: {test[0].text}" if len(test) else "passed"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return dict(
        pair for machine in MACHINES for pair in outcomes_on(machine, tmp_path_factory.mktemp(machine))
    )


@pytest.mark.parametrize("feature", FEATURES)
def test_a_case_passes_and_none_is_harmed(outcomes, feature):
    own = {name: outcome for name, outcome in outcomes.items() if name.startswith(f"{feature}-")}
    is_harmed = not all(outcome.startswith(("passed", "skipped")) for outcome in own.values())
    # A program with a mistake in it fails on stock too, and is then skipped.
    if is_harmed or "passed" not in own.values():
        pytest.fail("\n".join(f"{name}: {outcome}" for name, outcome in own.items()), pytrace=False)


@pytest.mark.stores_passes
def test_no_case_has_begun_to_skip(outcomes):
    ran = [name for name, outcome in outcomes.items() if not outcome.startswith("skipped")]
    assert_still_pass("harmless-features", ran)
