"""The README's example runs as it is printed, and each of its other claims names the checks that prove it."""

import re
from pathlib import Path

import pytest

from hf_anydevice._releases import UNDER_TEST
from interpreters import run
from stored_passes import FOLDER as PASSES
from stored_passes import are_for_these_releases

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", README, re.DOTALL))
SUITES = "conformance/anydevice_conformance/suites"
MAC, BOTH = ["mps"], ["mps", "rocm"]


def check(name, devices):
    """A check of the suite `fixes`, which must be on the lists of those that pass on these devices."""
    return f"{SUITES}/fixes/{name}", devices


def ours(name):
    return f"tests/{name}", []


CLAIMS = {
    "mends that in transformers, accelerate, peft, trl, sentence-transformers and diffusers": [
        check("test_rng.py::test_accelerator_restores_the_generator", MAC),
        check("test_quantized.py::test_lora_trains_on_weights_that_stay_packed", MAC),
        check("test_trl.py::test_ligers_switch_keeps_the_tiles_small", BOTH),
        check("test_neighbours.py::test_sentences_are_embedded_on_the_device", ["mlu"]),
        check("test_neighbours.py::test_a_diffusion_model_with_flash_attention", BOTH),
    ],
    "There is nothing to import": [
        ours(
            "core/test_installing.py::test_trainer_is_right_once_it_is_installed_and_uninstalling_leaves_nothing"
        )
    ],
    "checkpointing with dropout gives wrong gradients": [
        check("test_rng.py::test_checkpointing_recomputes_with_the_same_dropout", MAC)
    ],
    "equal, bit for bit": [check("test_rng.py::test_trainer_resumes_bit_for_bit", MAC)],
    "A missing operator, or a model's float64 step": [
        check("test_operators.py::test_an_operator_runs_with_gradients", MAC),
        check("test_precision.py::test_ibert_requantises_in_float64", MAC),
    ],
    "A script written for CUDA": [
        ours("redirect/test_redirect.py::test_cuda_code"),
        check("test_hints.py::test_a_script_that_falls_back_to_the_cpu_is_told_once", []),
        check("test_hints.py::test_an_error_for_want_of_cuda_names_the_way_out", []),
    ],
    "it arrives as float32, unless that would spoil it": [
        ours("redirect/cuda_float64.py::test_data_arrives_as_float32"),
        ours("redirect/cuda_float64.py::test_values_that_float32_would_spoil_are_refused"),
    ],
    "a torch without `torch.distributed`": [
        check("test_without_distributed.py::test_trainer_trains_saves_resumes_and_evaluates", [])
    ],
    "each must pass a trial on yours first": [
        ours("kernels/on_device_ladder.py::test_a_faulty_source_is_dropped_with_one_notice"),
        ours("kernels/test_ladder.py::test_models_on_a_simulated_mac"),
    ],
    "Some kernels return wrong numbers": [
        ours("errata/test_rows.py::test_a_call_is_wrong_without_its_erratum_and_right_with_it")
    ],
    "Flash attention raises without flash_attn, and long texts run out of memory": [
        check("test_attention.py::test_flash_attention_matches_eager_on_a_padded_batch", BOTH),
        check("test_attention.py::test_long_sdpa_training_keeps_no_score_matrix", ["mps", "rocm-gfx1030"]),
    ],
    "QLoRA stops": [
        check("test_bitsandbytes.py::test_qlora_trains_resumes_and_merges", BOTH),
        check("test_liger.py::test_a_step_is_the_plain_one_without_whole_logits", BOTH),
        ours("neighbours/test_qlora.py::test_the_loss_follows_the_cpus"),
    ],
    "GGUF, MLX, AWQ and GPTQ": [
        check("test_quantized.py::test_a_checkpoint_keeps_its_size_and_gives_the_cpus_logits", BOTH),
        check("test_quantized.py::test_a_format_loads_without_its_own_package", MAC),
        ours("quantized/test_quantized.py::test_packed_models"),
        ours(
            "quantized/packed_on_device.py::test_weights_stay_packed_only_where_stock_refuses_or_they_do_not_fit"
        ),
    ],
    "checks your set-up and says what to type": [
        ours("diagnose/test_doctor_amd.py::test_the_wrong_wheel"),
        ours("core/test_installing.py::test_the_lines_that_we_print_work_as_typed"),
    ],
    "lists what is mended here": [
        ours("core/test_commands.py::test_the_fixes_that_are_on_are_grouped_with_the_worst_trouble_first")
    ],
    "A simulated Radeon fails only the second case": [
        ours("core/test_readme.py::test_the_example_on_a_radeon")
    ],
    "torchvulkan, on a software renderer": [
        ours("generic/test_training.py::test_it_trains_on_the_device_with_the_cpus_loss")
    ],
    "Each fix has a check that fails without it": [
        ours("core/test_checks_prove_fixes.py::test_a_check_fails_without"),
        ours("core/test_checks_prove_fixes.py::test_every_check_passes_patched"),
    ],
    "already right gives the same values": [
        ours("conformance/test_harmless_features.py::test_a_case_passes_and_none_is_harmed")
    ],
    "never replaces your torch": [
        ours(
            "core/test_installing.py::test_trainer_is_right_once_it_is_installed_and_uninstalling_leaves_nothing"
        )
    ],
    "on a CPU or NVIDIA machine it changes nothing": [
        ours("core/test_contract.py::test_nothing_is_replaced_without_a_device"),
        ours("generic/test_choice.py::test_an_nvidia_card_gets_no_fix"),
    ],
    "The releases under test": [ours("core/test_readme.py::test_the_releases_are_those_under_test")],
    "tries distilgpt2 with and without the fixes": [
        ours("conformance/test_suites.py::test_smoke_shows_stock_failing_and_patched_passing_with_no_network")
    ],
    "leaves one file, with nothing private in it": [
        ours("conformance/test_suites.py::test_share_leaves_one_file_in_the_time_given"),
        ours("diagnose/test_privacy.py::test_no_spelling_of_a_path_an_address_or_a_name_survives"),
    ],
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_claim_has_its_checks(claim):
    assert claim in " ".join(README.split()), "The README no longer says this."
    for name, devices in CLAIMS[claim]:
        file, function = name.split("::")
        source = (ROOT / file).read_text(encoding="utf-8")
        assert f"\ndef {function}(" in source, f"{name} is gone, so mend the README or name another check."
        for device in devices:
            passes = (PASSES / f"fixes-{device}.txt").read_text(encoding="utf-8")
            assert re.search(rf"::{function}\b", passes), f"{name} is not known to pass on {device}."


def test_no_row_or_item_makes_a_claim_that_is_not_listed():
    rows = re.findall(r"^(?:\| (?!On |---)|- ).*", README.partition("## Manual")[0], re.MULTILINE)
    assert rows
    assert [row for row in rows if not any(claim in row for claim in CLAIMS)] == []


def test_the_releases_are_those_under_test():
    for package in ("torch", "transformers"):
        assert "{} {}.{} to {}.{}".format(package, *sum(UNDER_TEST[package], ())) in README


def transcript():
    """For each command that the README shows: its variables, its script and the lines below it."""
    for command in BLOCKS["console"].split("$ ")[1:]:
        typed, *lines = command.splitlines()
        *variables, _, script = typed.split()
        yield dict(variable.split("=") for variable in variables), script, lines


def output(variables, script, device, folder):
    """What the example prints, and the last line of its error if it has one."""
    (folder / script).write_text(BLOCKS["python"])
    finished = run(script, simulate=device, status=None, cwd=folder, HF_HUB_OFFLINE="1", **variables)
    return finished.stdout.splitlines() + finished.stderr.splitlines()[-1:] * bool(finished.returncode)


def assert_reads_as(printed, shown):
    pattern = ".*".join(map(re.escape, "\n".join(shown).split("…")))
    assert re.fullmatch(pattern, "\n".join(printed)), printed


on_line_n = pytest.mark.skipif(not are_for_these_releases(), reason="other releases print other words")


@on_line_n
@pytest.mark.parametrize(("variables", "script", "shown"), list(transcript()), ids=["stock", "patched"])
def test_the_example_prints_what_is_shown(variables, script, shown, tmp_path):
    assert_reads_as(output(variables, script, "mps", tmp_path), shown)


@on_line_n
@pytest.mark.slow
def test_the_example_on_a_radeon(tmp_path):
    (stock, script, [_, error]), (patched, _, right) = transcript()
    assert_reads_as(output(stock, script, "rocm", tmp_path), [right[0], error])
    assert_reads_as(output(patched, script, "rocm", tmp_path), right)
