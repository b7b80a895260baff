"""The suite `harmless`: that each of its measures can fail, and that none does, on simulated devices."""

import contextlib
import json
import time

import psutil
import pytest

from anydevice_conformance import results
from interpreters import run, run_code
from stored_passes import assert_still_pass

# Hooks on every module stand for a fix that does harm. They are in this process, and not in its twin.
JUDGE_HARMFUL_HOOKS = """
    import json
    import os

    import psutil
    import torch
    from torch.nn.modules import module

    from anydevice_conformance.suites.harmless._intended import Intended
    from anydevice_conformance.suites.harmless._observation import observe
    from anydevice_conformance.suites.harmless._trial import Case
    from anydevice_conformance.suites.harmless._twin import Twin, TwinError
    from anydevice_conformance.suites.harmless._verdict import StockIsWrong, harm_in
    from anydevice_simulator import parse

    device = torch.device("mps")
    twin = Twin(device, is_stock=True)


    def after_the_model(action):
        def hook(layer, inputs, output):
            if isinstance(output, tuple):
                action(output[-1])

        return module.register_module_forward_hook(hook)


    def scaling_weights(factor):
        def scale(layer, name, child):
            for weight in child.parameters(recurse=False):
                weight.data.mul_(factor)

        return module.register_module_module_registration_hook(scale)


    def double_if_unobserved(logits):
        if not torch._C._len_torch_dispatch_stack():
            logits.mul_(2)


    def judge(handle, feature="inference", **intended):
        case = Case(feature, "sdpa", True, "short")
        with handle:
            patched = observe(case, device)
        entries = [Intended("a-fix", lambda *_: True, **intended)] if intended else []
        try:
            harm = harm_in(case, patched, twin.observe(case), twin, entries)
        except StockIsWrong:
            return "stock is wrong"
        return sorted({line.partition(":")[0] for line in harm})


    one_read = {"more_operators": {"_to_copy": 1}, "more_syncs": {"_to_copy": 1}}
    not_checkpointed = {"feature": "checkpointed_dropout", "values_of": {"feature": "dropout"}}
    found = {
        "nothing": judge(after_the_model(lambda logits: None)),
        "work on the host": judge(after_the_model(lambda logits: torch.ones(3).sum().item())),
        "last bits": judge(scaling_weights(1 + 2**-22)),
        "other values": judge(after_the_model(lambda logits: logits.mul_(1.01))),
        "other values under dropout": judge(scaling_weights(1.01), "dropout"),
        "an error": judge(after_the_model(lambda logits: logits[99])),
        "a clone": judge(after_the_model(torch.clone)),
        "item": judge(after_the_model(lambda logits: logits.max().item())),
        "tolist": judge(after_the_model(torch.Tensor.tolist)),
        "a mask as index": judge(after_the_model(lambda logits: logits[logits > 0])),
        "synchronize": judge(after_the_model(lambda logits: torch.mps.synchronize())),
        "a product": judge(after_the_model(lambda logits: logits @ logits.mT)),
        "Python calls": judge(after_the_model(lambda logits: [(lambda: None)() for _ in range(1000)])),
        "calls within the simulator": judge(after_the_model(lambda logits: [*map(parse, ["mps"] * 1000)])),
        "a large tensor": judge(after_the_model(lambda logits: logits.new_empty(2**24))),
        "only outside a dispatch mode": judge(after_the_model(double_if_unobserved)),
        "empty_cache": judge(after_the_model(lambda logits: torch.mps.empty_cache())),
        "an intended read": judge(after_the_model(torch.Tensor.cpu), **one_read),
        "two reads for one": judge(after_the_model(lambda logits: (logits.cpu(), logits.cpu())), **one_read),
        "a clone for a read": judge(after_the_model(torch.clone), **one_read),
        "last bits for a read": judge(scaling_weights(1 + 2**-22), **one_read),
        "wrong values for right ones": judge(after_the_model(lambda logits: None), **not_checkpointed),
        "stock raises": judge(after_the_model(lambda logits: None), "generate"),
    }
    try:
        Twin(device, is_stock=True, seconds=0.01).observe(Case("training", "sdpa", True, "short"))
    except TwinError as error:
        found["no answer"] = str(error)
    twin.begin(Case("hessian_product", "sdpa", True, "long"))
    found["left running"] = [child.pid for child in psutil.Process().children()]
    print(json.dumps(found), flush=True)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def judged():
    return json.loads(run_code(JUDGE_HARMFUL_HOOKS, simulate="mps", HF_ANYDEVICE="0").stdout)


@pytest.mark.parametrize(
    ("hook", "measures"),
    [
        ("nothing", []),
        ("work on the host", []),
        ("last bits", ["values"]),
        ("other values", ["operator calls", "values"]),
        ("other values under dropout", ["values"]),
        ("an error", ["raises IndexError"]),
        ("a clone", ["operator calls"]),
        ("item", ["host syncs", "operator calls"]),
        ("tolist", ["host syncs", "operator calls"]),
        ("a mask as index", ["host syncs", "operator calls"]),
        ("synchronize", ["host syncs"]),
        ("a product", ["matmul shapes", "operator calls"]),
        ("Python calls", ["Python calls"]),
        ("calls within the simulator", []),
        ("a large tensor", ["operator calls", "peak memory"]),
        ("only outside a dispatch mode", ["values"]),
        ("empty_cache", ["cache flushes"]),
        ("an intended read", []),
        ("two reads for one", ["host syncs", "operator calls"]),
        ("a clone for a read", ["operator calls"]),
        ("last bits for a read", ["values"]),
        ("wrong values for right ones", ["values"]),
        ("stock raises", "stock is wrong"),
    ],
)
def test_harm_is_found_by_its_own_measure(judged, hook, measures):
    assert judged[hook] == measures


def test_a_twin_that_does_not_answer_is_given_up(judged):
    assert "no answer in 0.01 s" in judged["no answer"]


def test_a_twin_ends_with_its_worker(judged):
    [orphan] = judged["left running"]
    deadline = time.monotonic() + 30
    # Where no process adopts orphans, as in a container, it stays listed after its end.
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(orphan).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)


def harmless(folder, profile, *arguments, **variables):
    """The outcomes of the patched run, by the name of the case. The command must find no failure."""
    command = ("conformance", "run", "--suite", "harmless", "--simulate", profile, "--out", folder)
    run("-m", "hf_anydevice.cli", *command, *arguments, **variables)
    [result] = map(results.read, folder.glob("*.json"))
    return {test.id.partition("::")[2]: test.patched.status for test in result.tests}


@pytest.mark.slow
@pytest.mark.stores_passes
@pytest.mark.parametrize("profile", ["mps", "rocm", "mlu"])
@pytest.mark.timeout(1800)
def test_the_whole_suite_finds_no_harm(profile, tmp_path):
    outcomes = harmless(tmp_path, profile)
    # A case that stock fails is skipped, so a program with a mistake in it would never be heard of.
    passed = [name for name, status in outcomes.items() if status is results.Status.PASS]
    if profile == "mps":
        assert_still_pass("harmless-mps", passed)
    assert len(passed) >= 0.8 * len(outcomes) > 200


@pytest.mark.slow
def test_the_ways_round_faulty_kernels_are_not_taken_for_harm(tmp_path):
    outcomes = harmless(tmp_path, "mps,faults=known", "-k", "training-bert-padded-short")
    assert set(outcomes.values()) == {results.Status.PASS}


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_step_of_bert_base_makes_the_same_calls_as_stock(tmp_path):
    arguments = ("-k", "bert_base", "--timeout", "3000")
    outcomes = harmless(tmp_path, "mps", *arguments, ANYDEVICE_CONFORMANCE_FULL_SIZE="1")
    assert list(outcomes.values()) == [results.Status.PASS]
