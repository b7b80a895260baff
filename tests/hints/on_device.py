"""The hints, each case as the first program of a process. test_hints.py runs this on a simulated device."""

import copy
import io
import os
import pickle
import warnings

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as every_module

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny

TRUE = os.environ["HF_ANYDEVICE_SIMULATE"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    _tiny.llama(hidden_size=256, intermediate_size=2048, eos_token_id=None).save_pretrained(path)
    _tiny.tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture
def hints(caplog):
    hf_anydevice.deactivate()
    hf_anydevice.activate()
    assert is_watching()
    yield lambda: caplog.text.count("hf-anydevice run")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def is_watching():
    return bool(every_module._global_forward_pre_hooks) or hasattr(torch.cuda._is_compiled, "__wrapped__")


def fallback():
    return "cuda" if torch.cuda.is_available() else "cpu"


def loop(model, shape=(256, 512), steps=20):
    for _ in range(steps):
        model(torch.ones(shape))


def layer():
    return nn.Linear(512, 512)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def generate(model):
    model.generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=25)


def ask(folder, **options):
    transformers.pipeline("text-generation", folder, **options)("w5 w6", max_new_tokens=25)


def train(folder):
    _tiny.trainer(load(folder), torch.device("cpu"), f"{folder}/out", max_steps=11).train()


UNAWARES = {
    "a loop": lambda _: loop(layer().to(fallback())),
    "no device named": lambda _: loop(layer()),
    "counting cards": lambda _: loop(layer().to("cuda" if torch.cuda.device_count() else "cpu")),
    "convolutions": lambda _: loop(nn.Conv2d(32, 32, 3).to(fallback()), (8, 32, 32, 32)),
    "a recurrent layer": lambda _: loop(nn.LSTM(128, 128).to(fallback()), (32, 16, 128)),
    "generate": lambda folder: generate(load(folder).to(fallback())),
    "LoRA": lambda folder: generate(peft.get_peft_model(load(folder), peft.LoraConfig()).base_model),
    "a device map": lambda folder: generate(load(folder, device_map=fallback())),
    "a pipeline": lambda folder: ask(folder, device=0 if torch.cuda.is_available() else -1),
}
CHOSEN = {
    "to": lambda _: loop(layer().to("cpu")),
    "cpu": lambda _: fallback() and loop(layer().cpu()),
    "to, after loading": lambda folder: generate(load(folder).to(torch.device("cpu"))),
    "a device map": lambda folder: generate(load(folder, device_map={"": "cpu"})),
    "a pipeline": lambda folder: ask(folder, device="cpu"),
    "a pipeline, by number": lambda folder: ask(folder, device=-1),
    "Trainer": lambda folder: fallback() and train(folder),
    "Accelerator": lambda _: fallback() and loop(accelerate.Accelerator(cpu=True).prepare(layer())),
    "beside a model on the device": lambda _: layer().to(TRUE) and loop(layer().to(fallback())),
    "beside a tensor on the device": lambda _: (torch.ones(9, device=TRUE), loop(layer().to(fallback()))),
}


@pytest.mark.parametrize("program", UNAWARES)
def test_whoever_is_left_on_the_cpu_hears_it_once(program, folder, hints):
    UNAWARES[program](folder)
    assert (hints(), is_watching()) == (1, False)


@pytest.mark.parametrize("program", CHOSEN)
def test_whoever_chose_the_cpu_hears_nothing(program, folder, hints):
    CHOSEN[program](folder)
    assert (hints(), is_watching()) == (0, False)


def test_hiding_the_cards_is_a_choice(hints, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    loop(layer().to(fallback()))
    assert (hints(), is_watching()) == (0, False)


def test_a_default_device_is_a_choice(hints):
    with torch.device("cpu"):
        loop(layer())
    assert (hints(), is_watching()) == (0, False)


def test_little_work_is_no_reason_and_the_watch_gives_up(hints):
    loop(layer().to(fallback()), steps=2)
    assert is_watching()
    loop(nn.Linear(2, 2), (1, 2), steps=5_000)
    assert (hints(), is_watching()) == (0, False)


def test_a_model_that_was_built_on_the_device_ends_the_watch_at_its_first_layer(hints):
    nn.Linear(2, 2, device=TRUE)(torch.ones(2, device=TRUE))
    assert not is_watching()


def test_a_variable_that_is_set_too_late_is_named(hints, monkeypatch, caplog):
    monkeypatch.setenv("HF_ANYDEVICE_REDIRECT", "1")
    loop(layer().to(fallback()))
    assert "HF_ANYDEVICE_REDIRECT was set too late" in caplog.text


def test_a_watched_model_copies_pickles_traces_and_shows_a_mode_nothing(hints):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    model, x, seen = nn.Sequential(nn.LazyLinear(2)), torch.ones(1, 2), []
    expected = model(x)
    with Listing():
        model(x)
    assert seen == [nn.functional.linear]
    assert b"anydevice" not in pickle.dumps(model)
    torch.save(model, io.BytesIO())
    exported = torch.export.export(model, (x,), strict=False).module()
    for same in (copy.deepcopy(model), torch.fx.symbolic_trace(model), torch.vmap(model), exported):
        assert torch.equal(same(x), expected)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_compiling_ends_the_watch_before_it_can_disturb(wrap, hints):
    compiled = torch.compile(wrap(nn.Sequential(nn.Linear(2, 2))), fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        for _ in range(2):
            compiled(torch.ones(2))
            assert not is_watching()
