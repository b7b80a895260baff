"""A Llama with random weights, whole or packed, so that decoding can be measured with no download."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch.nn import Embedding, Linear, Parameter

from ...memory.packed import layers
from ...memory.packed.files import Block, Entry, Stored
from ...memory.packed.matrix import Matrix, as_integers
from ..kernels import Noise, mlx

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# Values to expand at a time, about as for a checkpoint of this size.
_BUDGET = 2**22


def build(sizes: dict[str, int], device: torch.device, dtype: torch.dtype, is_packed: bool) -> Any:
    """Packed, every matrix is in MLX's 4 bits. The head is tied to the embedding, as in Llama 3.2."""
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config=config).to(device)
    noise = Noise()
    for layer in [layer for layer in model.model.modules() if "weight" in layer._parameters]:
        if not isinstance(layer, Linear | Embedding):
            layer.weight = Parameter(torch.ones_like(layer.weight, device=device))
        elif is_packed:
            layers.pack(layer, {"weight": _matrix(noise, layer.weight, device)})
        else:
            layer.weight = Parameter(torch.empty_like(layer.weight, device=device).uniform_(-0.04, 0.04))
    if is_packed:
        layers.pack(model.lm_head, {"weight": model.model.embed_tokens.matrix("weight")}, is_borrowed=True)
    else:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, eos_token_id=[])
    return model.eval().requires_grad_(False)


def weight_bytes(model: Any) -> int:
    """A token reads each of them once, since the table of embeddings is also the head."""
    held = [*model.parameters(), *model.buffers()]
    return sum(tensor.nbytes for tensor in held if not tensor.is_meta)


def _matrix(noise: Noise, weight: torch.Tensor, device: torch.device) -> Matrix:
    form, parts = mlx(noise, weight.shape[0], weight.shape[1])
    entries = {role: Entry(role, tuple(part.shape), part.dtype, part.detach) for role, part in parts.items()}
    stored = Stored("weight", [Block(form, entries)])
    matrix = Matrix(stored, weight, is_transposed=False, budget=_BUDGET)
    for name, entry in stored.entries():
        setattr(matrix, name, entry.read().view(as_integers(entry.dtype)).to(device))
    matrix.sample = Parameter(torch.zeros(1, dtype=weight.dtype, device=device))
    return matrix
