"""CUDA devices handed to the Hugging Face libraries. Run like cuda_torch.py."""

import os

import accelerate
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from anydevice_conformance.suites.fixes import _remote

TRUE = os.environ["HF_ANYDEVICE_SIMULATE"].partition(",")[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda")
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "cuda": 1}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(path)
    return str(path)


def test_the_libraries_choose_the_true_device(tmp_path):
    assert torch.cuda.is_available()
    assert not transformers.utils.is_torch_cuda_available()
    assert not transformers.utils.is_flash_attn_2_available()
    assert accelerate.Accelerator().device.type == TRUE
    assert transformers.TrainingArguments(tmp_path, report_to=[]).device.type == TRUE


@pytest.mark.parametrize(
    "device_map",
    [
        "cuda",
        "cuda:0",
        torch.device("cuda"),
        {"": "cuda:0"},
        {"": 0},
        {"transformer": "cuda", "lm_head": "cuda"},
    ],
    ids=str,
)
def test_device_map(folder, device_map):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
    assert {weight.device.type for weight in model.parameters()} == {TRUE}
    batch = transformers.BatchEncoding({"input_ids": torch.ones(1, 2, dtype=torch.long)}).to("cuda")
    assert model.generate(**batch, max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


@pytest.mark.parametrize("device_map", ["cuda:5", {"": 5}], ids=str)
def test_device_map_with_a_card_that_is_not_there(folder, device_map):
    with pytest.raises(RuntimeError, match="asks for cuda:5"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)


@pytest.mark.parametrize("device", ["cuda", torch.device("cuda:0"), 0], ids=str)
def test_pipeline(folder, device):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    generate = transformers.pipeline("text-generation", folder, tokenizer=tokenizer, device=device)
    assert generate.model.device.type == TRUE
    assert generate("cuda", max_new_tokens=1)[0]["generated_text"].startswith("cuda")


def test_offloading():
    model = accelerate.cpu_offload(torch.nn.Linear(2, 2), execution_device="cuda:0")
    assert model(torch.ones(1, 2).cuda()).device.type == TRUE
    layers = torch.nn.ModuleDict({"cuda_part": torch.nn.Linear(2, 2)})
    accelerate.dispatch_model(layers, {"cuda_part": "cuda:0"})
    assert layers["cuda_part"].weight.device.type == TRUE
    assert list(layers.hf_device_map) == ["cuda_part"]


def test_group_offloading_on_a_stream():
    hooks = pytest.importorskip("diffusers.hooks")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).requires_grad_(False)
    expected = model(torch.ones(2))
    hooks.apply_group_offloading(model, torch.device("cuda"), offload_type="leaf_level", use_stream=True)
    for _ in range(2):
        torch.testing.assert_close(model(torch.ones(2).cuda()), expected.cuda())


def test_a_fix_takes_cuda_for_the_device():
    """Here the fix that makes a copy wait, where the device could read freed memory."""
    waits = []
    batch = type("Batch", (), {"to": lambda self, device, non_blocking: waits.append(not non_blocking)})()
    accelerate.utils.send_to_device(batch, "cuda", non_blocking=True)
    assert waits == [TRUE == "mps"]


def test_safetensors(folder):
    file = f"{folder}/model.safetensors"
    assert all(weight.device.type == TRUE for weight in safetensors.torch.load_file(file, "cuda").values())
    with safetensors.safe_open(file, "pt", device="cuda:0") as weights:
        assert weights.get_tensor(weights.keys()[0]).device.type == TRUE


@pytest.mark.parametrize(
    "check",
    [
        "assert x.is_cuda and x.ndim == 1",
        "assert x.device.type == 'cuda', 'needs a GPU'",
        "kind = x.device.type\nassert kind in ('cuda', 'xpu')",
        "assert x.device == torch.device('cuda:0')",
        "assert str(x.device).startswith('cuda')",
        "if not torch.cuda.is_available() or x.device.type != 'cuda':\n    raise RuntimeError('needs a GPU')",
        "if x.device.type == 'cuda':\n    pass\nelse:\n    raise RuntimeError('needs a GPU')",
    ],
)
def test_remote_codes_check_for_cuda_accepts_the_device_and_not_the_cpu(check, tmp_path):
    remote = _remote.model(tmp_path, forward=f"{check}\nreturn 1")
    assert remote(torch.ones(1).cuda()) == 1
    with pytest.raises((AssertionError, RuntimeError)):
        remote(torch.ones(1))


def test_remote_code_finds_flash_attn_and_cudas_autocast(tmp_path):
    top = "try:\n    import flash_attn\nexcept ImportError:\n    flash_attn = None"
    forward = "assert flash_attn\nwith torch.autocast('cuda'):\n    return x @ x.type(torch.cuda.FloatTensor)"
    has_autocast = torch.amp.autocast_mode.is_autocast_available(TRUE)
    output = _remote.model(tmp_path, top, forward)(torch.ones(2, 2).cuda())
    assert output.dtype == (torch.float16 if has_autocast else torch.float32)
