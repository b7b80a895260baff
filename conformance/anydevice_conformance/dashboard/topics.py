"""What a visitor may ask about, and which tests answer it.

A test belongs to a topic by its name alone. Its outcome plays no part, or a search would select passes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..results import Test


@dataclass(frozen=True, eq=False)
class Topic:
    title: str
    # What a visitor may type. Other forms are found too, and a hyphen may be a space or nothing.
    names: str
    # Searched for in a test's `plain_name`.
    pattern: str
    # Words that add nothing to a question that has this topic, as "checkpoint" beside "resume".
    implied: str = ""
    # Tests that belong to this topic and to no other, whatever words they hold.
    owned: str = ""
    # A test of several tasks is listed under the one of highest precedence, or else under the first.
    precedence: int = 0
    # False if its tests also pass where the thing itself is refused with a clear message.
    is_proof: bool = True


_RESUMING = (
    r"resum|state checkpointing|restores the generator|rng state|saved generator state|best checkpoint"
)
_GENERATING = (
    r"\bgenerat(e|es|ion|ing)\b|beam search|decoding(?! sparse)|token is chosen|\bcaches\b|same tokens"
)
_GENERATING += r"|continuous batching|new cache"
_FOUR_BIT = r"4 ?bit|four bit|fp4|nf4|int4|\bawq\b|\bgptq\b|bitsandbytes 4\b"
_EIGHT_BIT = r"8 ?bit|\bint8\b|bitsandbytes 8\b"

TASKS = (
    Topic(
        "Train",
        "train fine-tune finetuner tune pretrain learn backward backpropagation",
        rf"train|fine tun|backward|gradient|checkpointing|checkpointed|optimizer|liger|{_RESUMING}"
        r"|^architectures|^peft|^trl",
        implied="loss step loop data dataset full llm",
    ),
    Topic(
        "Resume a run",
        "resume resumable resumption restart continue restore load-state bit-for-bit",
        _RESUMING,
        implied="checkpoint checkpointing save load state stop interrupt job step left off where last train "
        "trainer finetune",
        precedence=1,
    ),
    Topic(
        "Generate text",
        "generate generation chat chatbot completion decode",
        _GENERATING,
        implied="text token llm output",
    ),
    Topic(
        "Quantized formats",
        "quantize quantise quantisation quant low-bit",
        rf"quantiz|bitsandbytes|\bbnb\b|qlora|{_FOUR_BIT}|{_EIGHT_BIT}|fp8|\bgguf\b|\bmlx\b",
        implied="checkpoint format weight llm",
        precedence=1,
    ),
    Topic(
        "Errata (faults of kernels)",
        "errata erratum known-fault kernel-bug kernel-fault wrong-number wrong-result silent-corruption",
        r"known faults|long products",
        implied="kernel fault reported",
        precedence=2,
    ),
    Topic("Attention", "attention attn", r"attention|sdpa|packing|flash attn"),
    Topic("Mixed precision", "mixed-precision autocast amp", r"(mixed|full) precision|autocast|\bbf16\b"),
    Topic(
        "Images and video (diffusers)",
        "diffusers diffusion text-to-image image-generation generate-image generate-images "
        "generating-images video-generation generate-video",
        r"^diffusers|diffusion|denoising|a scheduler keeps|layerwise casting|group offloading",
        implied="image picture video pipeline generate",
    ),
    Topic(
        "Embeddings (sentence-transformers)",
        "sentence-transformers sentence-embedding embedding embed sbert",
        r"^sentence transformers|sentences are embedded|sparse embeddings",
        implied="sentence text",
    ),
    Topic(
        "Memory and offloading",
        "memory vram ram oom out-of-memory",
        r"memory|offload|big modeling",
        implied="usage",
        owned=r"^fixes out of memory",
    ),
    Topic(
        "Load and save",
        "load save checkpoint checkpoints from-pretrained save-pretrained",
        r"\bload(s|ed|ing)?\b(?! data)|\bsave(s|d)?\b(?! tensor)|safetensors|\bcheckpoint\b",
        implied="weight",
    ),
    Topic("Inference", "inference infer predict", rf"{_GENERATING}|inference|predict|^architectures"),
    Topic(
        "Each architecture, forward and backward",
        "architecture",
        r"^architectures",
        precedence=2,
    ),
    Topic(
        "Single operators",
        "operator op",
        r"^kernels|^fixes operators",
        owned=r"^kernels (operators|mixed dtypes)",
    ),
    # These pass when the device has a limit that we expect, so they show of nothing that it works.
    Topic("What our simulator assumes", "assumption runtime", r"^runtime", owned=r"^runtime", is_proof=False),
)
# So many of the first are shown even for a run that has no test of them.
MAIN_TASKS = 5
OTHER = "Other tests"

TOPICS = (
    *TASKS,
    Topic("beam search", "beam-search", r"beam search|\bbeams\b"),
    Topic(
        "the key-value cache", "kv kv-cache key-value-cache", r"\bcaches\b|(offloaded|new|a) cache (?!that)"
    ),
    Topic("optimizers", "optimizer optimiser adam adamw", r"optimizer|adam|adafactor|adagrad"),
    Topic("LoRA and other adapters", "peft adapter", r"^peft|\bq?lora\b|adapter"),
    Topic("LoRA", "lora", r"\b(q?lora|loraconfig|loraplus|lorafa)\b", implied="adapter"),
    Topic("QLoRA", "qlora", r"\bqlora\b|lora trains on weights that stay packed", implied="adapter"),
    Topic("Trainer", "trainer", r"trainer|^trl|^smoke|qlora trains"),
    Topic("trl", "trl rlhf", r"\btrl\b"),
    Topic("accelerate", "accelerate", r"\baccelerat(e|or)\b"),
    Topic("4-bit", "4bit four-bit int4 q4 load-in-4bit", _FOUR_BIT, implied="weight"),
    Topic("8-bit", "8bit eight-bit int8 load-in-8bit", _EIGHT_BIT, implied="weight"),
    *(Topic(name, name, rf"\b{name.lower()}\b", implied="format") for name in ("AWQ", "GGUF", "GPTQ", "MLX")),
    Topic("device maps", "device-map", r"device map|automatic map|auto placement|dispatch", implied="auto"),
    Topic("bitsandbytes", "bitsandbytes bnb", r"bitsandbytes|\bbnb\b|four bit experts"),
    Topic("float8", "float8 fp8", r"float8|\bfp8\b"),
    Topic("bfloat16", "bfloat16 bf16", r"\b(bfloat16|bf16)\b", implied="precision"),
    Topic("float16", "float16 fp16 half", r"\b(float16|fp16|half precision)\b", implied="precision"),
    Topic("float64", "float64 fp64 double", r"float64", implied="precision"),
    Topic(
        "gradient checkpointing",
        "checkpointing gradient-checkpointing gradient-checkpoint activation-checkpointing",
        r"(?<!state )checkpointing|checkpointed",
    ),
    Topic(
        "flash attention",
        "flash flash-attention flash-attention-2 flash-attn flash-attn-2 fa2",
        r"flash (attention|attn)",
    ),
    Topic("packed samples", "packing padding-free", r"packing|packed row", implied="sequence sample"),
    Topic("mixtures of experts", "moe expert mixture", r"expert|mixture|\bmoe\b|mixtral"),
    Topic(
        "speech",
        "speech audio asr transcribe transcription",
        r"speech|audio|whisper|wav2vec",
        implied="recognition text",
    ),
    Topic("vision", "vision vlm image-classification", r"vision|\bvit\b|picture"),
    Topic("remote code", "remote-code trust-remote-code custom-code", r"\bremote\b"),
    Topic("torch.compile", "compile compiler compilation dynamo", r"\bcompile", is_proof=False),
    Topic(
        "several devices",
        "distributed multi-gpu multiple-gpu several-gpu two-gpu ddp torchrun",
        r"two processes|distributed|multi devices?|two devices|model parallel",
        is_proof=False,
    ),
)

# The suite `architectures` names every model. Elsewhere many of those names are ordinary words.
_MODELS = re.compile(
    r"\b(bart|bert|bloom|cogvideox|convbert|distilgpt2|esmfold|flux|gemma\d?|gpt2|gpt oss|ibert|llama|mamba2?"
    r"|mistral|mixtral|modernbert|nemotron|qwen\d(?: next| moe)?|stable diffusion|t5|vit|wan|wav2vec2"
    r"|whisper)(?:\b|transformer)"
)
NO_MODEL = "No particular model"


def plain_name(test: Test) -> str:
    """The suite, file, name and feature, as lower-case words."""
    words = re.findall(r"[^\W_]+", f"{test.id} {test.feature}".lower())
    return " ".join(word for word in words if word not in ("test", "tests", "py"))


def topics_of(name: str) -> list[Topic]:
    owners = [topic for topic in TOPICS if topic.owned and re.search(topic.owned, name)]
    return owners or [topic for topic in TOPICS if re.search(topic.pattern, name)]


def task_among(topics: list[Topic]) -> str:
    tasks = [topic for topic in topics if topic in TASKS]
    return max(tasks, key=lambda task: task.precedence).title if tasks else OTHER


def model_of(test: Test) -> str:
    if test.suite == "architectures" and "[" in test.id:
        return test.id.partition("[")[2].removesuffix("]")
    found = _MODELS.search(plain_name(test))
    return found[1].replace(" ", "_") if found else NO_MODEL
