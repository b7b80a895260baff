"""What `public_text` hides and what it keeps. Every private name here is made up."""

import json
import platform
import random
import string
import urllib.parse

import pytest

from hf_anydevice.diagnose.privacy import public_text

# Every library uses these words, so only their place in the text shows that they are private.
ORDINARY = ["vision", "weights", "small", "stream", "leaf", "master", "cache", "scale", "parent", "window"]
ALPHABETS = [
    string.ascii_lowercase,
    string.ascii_letters + string.digits,
    "äöüßéñçøabc",
    "项目模型私有张伟",
    "абвгдеж",
]
PATHS = [
    "/data/{}/a.bin",
    "/data/{}",
    "~/{}/run.py",
    "../../{}/run.py:12",
    "clients/{}/a.bin",
    "{}/llama-7b",
    "/Volumes/My Disk/{}/a.bin",
    "/Volumes/My {} Disk/a.bin",
    "/Volumes/Disk/My {}",
    "/data/x (old), {}'s copy/a.bin",
    "/data/v1.2 {}/a.bin",
    "/home/{}/venv/lib/python3.11/site-packages/torch/nn/functional.py",
    r"C:\Users\Ada {}\a.py",
    r"\\{}\share\a.py",
    "file:///data/{}/a.bin",
    "s3://{}/a.bin",
    "https://huggingface.co/{}/x/resolve/main/config.json",
    "https://ada:{}@example.org/x",
    "https://example.org/x?owner={}&a=1",
]
NAMES = [
    "{}@example.org",
    "ada@{}.example",
    "{}.example:8080",
    "{}:8080",
    "models--{}--x",
    "{}-llm-v2",
    "{}_llm_v2",
]
SPELLINGS = [
    str,
    repr,
    json.dumps,
    urllib.parse.quote_plus,
    "[{}]".format,
    "`{}`".format,
    "({})".format,
    str.upper,
]
SENTENCES = [
    "OSError: cannot read {}",
    "OSError: {}: No such file or directory",
    "UserWarning: {} is not there.",
    "HF_HOME={}",
    "test_load[{}]",
    "Traceback (most recent call last):\n  File {}, line 3, in forward\nValueError: 3",
]


def made_up_word(draw):
    return "".join(draw.choices(draw.choice(ALPHABETS), k=draw.randint(8, 40)))


@pytest.mark.parametrize("seed", range(3))
def test_no_spelling_of_a_path_an_address_or_a_name_survives(seed):
    draw = random.Random(seed)
    for _ in range(1500):
        word = draw.choice([made_up_word(draw), draw.choice(ORDINARY)])
        text = draw.choice(SENTENCES).format(draw.choice(SPELLINGS)(draw.choice(PATHS + NAMES).format(word)))
        shown = public_text(text).lower()
        assert word.lower() not in shown, text
        assert shown.isascii() and "%" not in shown, text


def test_an_unknown_word_survives_nowhere():
    draw = random.Random(0)
    neighbours = [*string.punctuation, " ", "\n", "\x1b[0m", "aten::", "test_", "Error", "2.13.0+", ".py", ""]
    for _ in range(3000):
        word = "".join(draw.choices(string.ascii_lowercase, k=12))
        text = "".join([*draw.choices(neighbours, k=3), word, *draw.choices(neighbours, k=3)])
        assert word not in public_text(text), text


def test_no_network_address_survives():
    draw = random.Random(0)
    for _ in range(300):
        groups = [f"{draw.getrandbits(16):x}" for _ in range(8)]
        four = ".".join(str(draw.randrange(256)) for _ in range(4))
        card = ":".join(f"{draw.getrandbits(8):02x}" for _ in range(6))
        for address in (four, f"{four}:443", ":".join(groups), f"fe80::{groups[0]}", card):
            assert public_text(f"no route to {address}.") == "no route to <hidden>."


@pytest.mark.parametrize("source", ["LOGNAME", "WANDB_PROJECT", "HF_TOKEN", "HOME", "host", "folder"])
def test_an_ordinary_word_is_hidden_once_it_is_a_name_here(source, monkeypatch, tmp_path):
    text = "Window owns it: 'window', test_window_owner,\n            window"
    assert public_text(text) == text
    if source == "host":
        monkeypatch.setattr(platform, "node", lambda: "window.example")
    elif source == "folder":
        (tmp_path / "my window").mkdir()
        monkeypatch.chdir(tmp_path / "my window")
    else:
        monkeypatch.setenv(source, "/people/window" if source == "HOME" else "window")
    assert public_text(text) == "<hidden> owns it: '<hidden>', <hidden>,\n            <hidden>"


@pytest.mark.parametrize(
    "text",
    [
        "NotImplementedError: The operator 'aten::_linalg_eigh.eigenvalues' is not implemented for MPS.",
        "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.",
        "RuntimeError: MPS backend out of memory (MPS allocated: 17.45 GiB, max allowed: 18.13 GB).",
        "RuntimeError: \"addmm\" not implemented for 'Half'",
        "mat1 and mat2 shapes cannot be multiplied (4x768 and 512x3), on cuda:1 in torch.bfloat16",
        "torch.AcceleratorError: HIP error: invalid device function (hipErrorInvalidDeviceFunction)",
        "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        "The agent attempted to access memory beyond the largest legal address.",
        "Error: Insufficient Memory (kIOGPUCommandBufferCallbackErrorOutOfMemory)",
        "Tensor-likes are not close!\nMismatched elements: 3 / 16 (18.8%), difference: 1.2e-05",
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "size mismatch for model.layers.0.self_attn.q_proj.weight: torch.Size([8, 4])",
        "OSError: libamdhip64.so.7: cannot open shared object file: No such file or directory",
        "OSError: We couldn't connect to 'https://huggingface.co' to load the files",
        "huggingface_hub.errors.LocalEntryNotFoundError, httpx.ConnectError",
        "requests.exceptions.ConnectionError",
        "Temporary failure in name resolution, Name or service not known",
        "2.13.0+cpu 2.14.0.dev20260101+rocm7.1 2.9.0a0+git1c57644 1.22.0+torch2.4.0 6.4.43482-0f2d60242",
        "Apple M2 Max, AMD Radeon RX 7900 XTX, AMD Instinct MI300X",
        "gfx90a:sramecc+:xnack-, MLU370-X8, Radeon 780M",
        "llvmpipe (LLVM 15.0.6, 256 bits), Ubuntu 24.04.2 LTS, x86_64, macOS 15.3.1",
        "expandable_segments:True,max_split_size_mb:128 rocm,arch=gfx1031,memory=256mib",
    ],
)
def test_what_a_maintainer_needs_is_kept(text, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    assert public_text(text) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "../My Disk/site-packages/torch/nn/functional.py:12: in linear",
            "<path>/torch/nn/functional.py:12: in linear",
        ),
        (r'File "C:\a b\transformers\trainer.py", line 3', 'File "<path>/transformers/trainer.py", line 3'),
        ('at "/b/aten/src/ATen/native/mps/Linear.mm":45', 'at "<path>/Linear.mm":45'),
        ("/acme/tests/test_hooks.py:3: in test_it", "<path>/test_hooks.py:3: in test_it"),
        ("/acme/train.py:7: expected 3, got 4", "<path>:7: expected 3, got 4"),
        ("torch 2.13.0+acme1", "torch 2.13.0+<hidden>"),
        ("Pool(host='cluster', port=443)", "Pool(host='<hidden>', port=443)"),
        ("no model 'Small Zorblax Vision'", "no model '<hidden>'"),
    ],
)
def test_only_the_private_part_is_replaced(text, shown):
    assert public_text(text) == shown


def test_a_folder_called_test_hides_nothing(monkeypatch, tmp_path):
    (tmp_path / "test").mkdir()
    monkeypatch.chdir(tmp_path / "test")
    text = "test requires multiple accelerators, in test_dispatch_model"
    assert public_text(text) == text


def test_a_user_named_like_a_chip_keeps_the_chip(monkeypatch):
    monkeypatch.setenv("LOGNAME", "max")
    assert public_text("max has an Apple M2 Max") == "<hidden> has an Apple M2 Max"
