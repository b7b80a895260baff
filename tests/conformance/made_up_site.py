"""Results of six runs, with the names of real tests. No such hardware was tested: never publish these."""

import json

from hf_anydevice import cli

PASS = {"status": "pass"}
FAIL = {
    "status": "fail",
    "message": "AssertionError: the weights differ\n" + "  a line of the traceback\n" * 60,
}
SKIP = {"status": "skip", "message": "needs two cards"}
UNREACHED = {"status": "not run"}

RESUMES = "test_trainer_resumes_bit_for_bit"
RESTORES = "test_accelerator_restores_the_generator"
FOUR_BIT = "test_qlora_trains_resumes_and_merges[nf4]"
EIGHT_BIT = "test_qlora_trains_resumes_and_merges[int8]"
UPSTREAM_RESUMES = "CheckpointTest::test_can_resume_training"
OFFLOADED = "test_the_offloaded_cache_gives_the_same_tokens[1]"
REINSTANTIATED = "AcceleratorTester::test_accelerator_can_be_reinstantiated"
DISPATCHED = "BigModelingTester::test_dispatch_model"
MODELS = (
    "bart bert bloom gemma2 gemma3 gpt2 llama llava mamba mistral mixtral opt phi3 qwen2 qwen3 t5 whisper"
)

_PASSES = {
    "accelerate/tests/test_state_checkpointing.py": [UPSTREAM_RESUMES],
    "accelerate/tests/test_accelerator.py": [REINSTANTIATED],
    "accelerate/tests/test_big_modeling.py": [DISPATCHED],
    "architectures/test_models.py": [f"test_matches_the_cpu[{model}]" for model in MODELS.split()],
    "harmless/test_programs.py": [
        f"test_no_harm[{program}-{model}-full-short]"
        for program in ("training", "generate")
        for model in ("llama", "t5")
    ],
    "kernels/test_known_faults.py": ["test_a_reported_call_is_right[strided-softplus]"],
    "fixes/test_bitsandbytes.py": ["test_a_script_that_counts_on_the_cpu_still_runs[int8]"],
    "runtime/test_precision.py": ["test_float64"],
}
_MENDED = {
    "fixes/test_rng.py": {
        RESUMES: "trainer-resume-rng",
        RESTORES: "accelerator-resume-rng",
        "test_checkpointing_recomputes_with_the_same_dropout[reentrant]": "checkpoint-rng",
    },
    "fixes/test_bitsandbytes.py": dict.fromkeys((FOUR_BIT, EIGHT_BIT), "bitsandbytes-kernels"),
    "fixes/test_memory.py": {OFFLOADED: "offloaded-cache"},
}


def _tests(changes, suites):
    named = [(file, name, {}) for file, names in _PASSES.items() for name in names]
    for file, fixes in _MENDED.items():
        named += [(file, name, {"stock": FAIL, "mended_by": [fix]}) for name, fix in fixes.items()]
    tests = []
    for file, name, own in named:
        feature = file.rpartition("/test_")[2].removesuffix(".py").replace("_", " ")
        test = {"id": f"{file}::{name}", "feature": feature, "cpu": PASS, "stock": PASS, "patched": PASS}
        if file.startswith("runtime"):
            test |= {"cpu": UNREACHED, "patched": UNREACHED}
        if file.startswith(suites):
            tests.append(test | own | changes.get(name, {}))
    return tests


def _run(backend, chip, system, changes, transformers="5.27.1", suites="", **more):
    device = {"backend": backend, "torch_type": backend, "description": chip, "kind": "hardware"}
    if chip.endswith("(simulated)"):
        device |= {"kind": "simulated", "profile": backend}
    packages = {"torch": "2.13.0", "transformers": transformers, "accelerate": "1.16.0"}
    return {
        "format": "hf-anydevice-conformance",
        "version": 1,
        "started": "2026-12-25T12:00:00Z",
        "device": device,
        "environment": {"python": "3.11.7", "system": system, "packages": packages},
        "tests": _tests(changes, suites),
        **more,
    }


_FAILS = {"stock": FAIL, "patched": FAIL, "mended_by": []}
_SKIPS = {"stock": SKIP, "patched": SKIP, "mended_by": []}
_ON_THE_CARD = {
    RESUMES: {"patched": UNREACHED, "mended_by": []},
    RESTORES: {"stock": UNREACHED, "mended_by": []},
    OFFLOADED: {"cpu": UNREACHED, "stock": UNREACHED, "patched": UNREACHED, "mended_by": []},
}
_ON_THE_OLD_RELEASE = {
    REINSTANTIATED: _FAILS | {"cpu": SKIP, "known": {"reason": "It has a closed list.", "applies": False}},
    DISPATCHED: _FAILS | {"cpu": SKIP, "known": {"reason": "A kernel is missing."}},
}
RUNS = {
    "m1": _run("mps", "Apple M1", "Darwin 14.6 arm64", {OFFLOADED: _SKIPS}),
    "m4": _run("mps", "Apple M4 Max", "Darwin 15.2 arm64", {RESUMES: _FAILS, FOUR_BIT: _FAILS}),
    "simulated": _run("mps", "Apple M3 (simulated)", "Linux x86_64", {}),
    "old": _run("mps", "Apple M3 (simulated)", "Linux x86_64", _ON_THE_OLD_RELEASE, transformers="4.57.6"),
    "card": _run(
        "rocm", "AMD Instinct MI300X", "Linux x86_64", {}, errata={"one": "absent", "two": "worked round"}
    ),
    "partial": _run(
        "rocm",
        "AMD Radeon RX 7900 XTX",
        "Linux x86_64",
        _ON_THE_CARD,
        suites=("fixes", "runtime"),
        finished=False,
    ),
}


def build(folder, *names):
    """Of the runs named, or else of all."""
    for name in names or RUNS:
        (folder / f"{name}.json").write_text(json.dumps(RUNS[name]))
    assert cli.main(["conformance", "report", str(folder), "--out", str(folder)]) == 0
    return folder
