"""`transformers serve` on each simulated device, with no network, asked by OpenAI's own client."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from interpreters import environment

pytestmark = pytest.mark.slow
NEW_TOKENS = 8
QUESTIONS = [" ".join(f"w{7 * word + length}" for word in range(1, length)) for length in (15, 2, 9, 5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model in float32, so that no rounding can change a token."""
    import torch
    import transformers

    from anydevice_conformance.suites.fixes import _tiny

    folder = tmp_path_factory.mktemp("model")
    settings = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    _tiny.llama(vocab_size=128, eos_token_id=2, pad_token_id=0, **settings).to(torch.float32).save_pretrained(
        folder
    )
    tokenizer = _tiny.tokenizer(128)
    tokenizer.chat_template = "{% for message in messages %}w3 {{ message.content }} {% endfor %}w4"
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(do_sample=False, eos_token_id=2, pad_token_id=0).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def answers_on_the_cpu(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), []
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(chat(question), return_tensors="pt", return_dict=True)
        written = model.generate(**prompt, max_new_tokens=NEW_TOKENS)[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True).split())
    assert len(set(map(tuple, answers))) == len(QUESTIONS) and all(answers)
    return answers


def chat(question):
    return [{"role": "user", "content": question}]


@contextlib.contextmanager
def server(folder, profile, options, log):
    """Gives its address. The model runs in a child of the server, so the two get a process group."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host", "127.0.0.1"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port), *options],
            env=environment(f"{profile},memory=512MiB", HF_HUB_OFFLINE="1", USE_HUB_KERNELS="1"),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("profile", "options"),
    [
        *((profile, "") for profile in ("mps", "rocm", "mlu")),
        ("mps", "--continuous-batching"),
        # SDPA's mask for a batch of the default size is larger than these small cards.
        *((profile, "--continuous-batching --cb-max-batch-tokens 64") for profile in ("rocm", "mlu")),
        ("rocm", "--continuous-batching --attn-implementation flash_attention_3"),
    ],
)
def test_answers_are_the_cpus(profile, options, folder, answers_on_the_cpu, tmp_path):
    openai = pytest.importorskip("openai")
    with server(folder, profile, options.split(), tmp_path / "log") as address:
        direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
        client = openai.OpenAI(base_url=address, api_key="none", max_retries=0, http_client=direct)

        def ask(question, **settings):
            return client.chat.completions.create(
                model=str(folder), messages=chat(question), max_tokens=NEW_TOKENS, **settings
            )

        def whole(question):
            return ask(question).choices[0].message.content.split()

        def streamed(question):
            chunks = [chunk.choices[0].delta.content for chunk in ask(question, stream=True) if chunk.choices]
            return "".join(filter(None, chunks)).split()

        assert whole(QUESTIONS[0]) == streamed(QUESTIONS[0]) == answers_on_the_cpu[0]
        with ThreadPoolExecutor(2 * len(QUESTIONS)) as pool:
            at_once = [pool.map(way, QUESTIONS) for way in (whole, streamed)]
            assert list(map(list, at_once)) == [answers_on_the_cpu] * 2
