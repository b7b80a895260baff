import dataclasses
import io
import json

import pytest
import torch
import transformers
from rich.console import Console

from hf_anydevice import cli
from hf_anydevice.diagnose.bench import display, runner
from hf_anydevice.diagnose.bench.memory import TensorPeak
from hf_anydevice.diagnose.bench.results import Case, Measurement, Plan, verdicts
from interpreters import run

TINY = {
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}),
    "bert": (
        "AutoModelForMaskedLM",
        {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (family, sizes) in TINY.items():
        config = transformers.AutoConfig.for_model(
            name, vocab_size=512, eos_token_id=1, bos_token_id=1, **sizes
        )
        getattr(transformers, family).from_config(config).save_pretrained(folder / name)
    transformers.ResNetConfig().save_pretrained(folder / "resnet")
    return folder


@pytest.fixture
def bench(models, capsys, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_STEPS", 3)

    def call(model, *options, status=0):
        assert cli.main(["bench", "--model", str(models / model), "--length", "8", *options]) == status
        return capsys.readouterr()

    return call


def timed(device, times_by_batch_size):
    return [
        Measurement(Case("train", device, "float32", size), 64 * size, tuple(times), 2**30)
        for size, times in times_by_batch_size.items()
    ]


CPU = timed("cpu", {1: [1.0] * 3, 4: [4.0] * 3, 16: [16.0] * 3})


@pytest.mark.parametrize(
    ("device_times", "wins_from"),
    [
        ({1: [0.5] * 3, 4: [1.0] * 3, 16: [2.0] * 3}, 1),
        ({1: [2.0] * 3, 4: [2.0] * 3, 16: [2.0] * 3}, 4),
        ({1: [0.5] * 3, 4: [5.0] * 3, 16: [2.0] * 3}, 16),
        ({1: [2.0] * 3, 4: [3.0, 3.9, 6.0], 16: [2.0] * 3}, 16),
        ({1: [0.5] * 3, 4: [1.0] * 3, 16: [20.0] * 3}, None),
        ({1: [2.0] * 3, 4: [2.0] * 3, 16: []}, 4),
    ],
)
def test_from_which_batch_size_the_device_wins(device_times, wins_from):
    (verdict,) = verdicts(CPU + timed("mps", device_times))
    assert verdict.wins_from == wins_from


@pytest.mark.parametrize(("encoding", "block"), [("utf-8", "█"), ("cp1252", "#")])
@pytest.mark.parametrize("is_simulated", [False, True])
def test_the_chart(is_simulated, encoding, block):
    measurements = CPU + timed("mps", {1: [2.0] * 3, 4: [2.0] * 3, 16: [2.0] * 3})
    for place, stock in ((3, {"seconds": (2.5,) * 3}), (4, {"error": "no float64"})):
        measured = measurements[place]
        measurements[place] = dataclasses.replace(measured, stock=Measurement(measured.case, **stock))
    plan = Plan("[red]mine", ["train"], [1, 4, 16], ["float32"], 64)
    page = io.TextIOWrapper(io.BytesIO(), encoding)
    display.show(
        display.Run(plan, "mps", "Apple M2", is_simulated, 8, {}, measurements), Console(file=page, width=80)
    )
    page.seek(0)
    text = page.read()
    assert text.startswith("[red]mine")
    assert "2,000.0 2,500.0" in text
    assert "2,000.0   fails" in text
    assert "batch size 4: without the fixes, no float64" in text
    assert f"1,024      512 {block * 8}  8.00x" in text
    assert ("wins from batch size 4 (8.00 times" in text) != is_simulated
    assert ("these times mean nothing" in text) == is_simulated


def test_the_tensor_peak_counts_a_storage_once_and_forgets_it_when_freed():
    kept = torch.zeros(1000)
    with TensorPeak("cpu", [kept, kept[1:]]) as counter:
        for _ in range(5):
            torch.ones(500).view(5, 100).add_(1)
    assert counter.peak == 4 * 1500


@pytest.mark.parametrize(
    ("model", "tasks"), [("gpt2", ["train", "generate"]), ("t5", ["train", "generate"]), ("bert", ["train"])]
)
def test_each_kind_of_model_on_the_cpu_alone(bench, model, tasks):
    result = json.loads(bench(model, "--batch-size", " 2, 2", "--json").out)
    assert [(each["task"], each["device"]) for each in result["measurements"]] == [
        (task, "cpu") for task in tasks
    ]
    assert all(len(each["seconds"]) == 3 and each["peak_bytes"] > 0 for each in result["measurements"])
    assert "only the CPU" in result["caveat"]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch cannot train in float16 on MPS")
def test_a_simulated_device_that_runs_out_of_memory(models):
    options = "--model", models / "gpt2", "--batch-size", "1,1024", "--dtype", "FP32,fp16", "--json"
    finished = run("-m", "hf_anydevice.cli", "bench", "--task", "train", *options, simulate="mps,memory=8MiB")
    result = json.loads(finished.stdout)
    assert result["simulated"]
    assert result["verdicts"] == []
    cpu, single, half, large_cpu, *large = result["measurements"]
    # Two ways to count: the device's allocator, and the storages on the CPU.
    assert single["peak_bytes"] == pytest.approx(cpu["peak_bytes"], rel=0.25)
    assert half["dtype"] == "float16"
    assert half["seconds"]
    assert single["stock"]["seconds"]
    assert cpu["stock"] is None
    assert large_cpu["seconds"]
    assert [each["limit"] for each in large] == ["out of memory"] * 2
    assert "6/6 train, batch size 1024, mps float16" in finished.stderr


def test_ctrl_c_keeps_what_was_measured(bench, monkeypatch):
    def interrupt_generation(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "generate", interrupt_generation)
    assert "Training" in bench("gpt2", "--batch-size", "1", status=130).out


def test_results_that_are_not_finite_get_no_time(bench, models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "gpt2")
    model.lm_head.weight.data.fill_(float("nan"))
    model.save_pretrained(models / "broken")
    assert "the results are not finite" in bench("broken", "--batch-size", "1", status=1).out


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("absent", [], "cannot load"),
        ("resnet", [], "runs language models"),
        ("bert", ["--task", "generate"], "cannot generate"),
        ("gpt2", ["--task", "packed"], "no kernels for packed weights on cpu"),
        ("gpt2", ["--length", "33"], "at most 32 tokens"),
    ],
)
def test_a_model_that_does_not_suit(bench, model, options, words):
    assert words in bench(model, *options, status=2).err


@pytest.mark.parametrize("option", ["--batch-size=0", "--batch-size=", "--batch-size=99999", "--dtype=int8"])
def test_a_wrong_option(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", option])
    assert option.partition("=")[0] in capsys.readouterr().err
