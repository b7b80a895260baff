"""Models in plain torch that are called as transformers' are, so that one program serves both."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


class TorchModel(nn.Module):
    def __init__(self, layers: list[nn.Module], vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(width, vocabulary)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        hidden = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        padding = None if attention_mask is None else attention_mask == 0
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=padding)
        logits = self.head(hidden)
        if labels is None:
            return (logits,)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


class SdpaLayer(nn.Module):
    """Calls torch's attention itself: under a mask if there is padding, and else causally."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.project = nn.Linear(width, 3 * width)
        self.adds_in_place = False

    def forward(self, hidden: Tensor, src_key_padding_mask: Tensor | None) -> Tensor:
        query, key, value = self.project(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None if src_key_padding_mask is None else ~src_key_padding_mask[:, None, None]
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, dropout, mask is None)
        if self.adds_in_place:
            mixed += value
        return torch.tanh(mixed.transpose(1, 2).flatten(2))
