"""Small batches that a model might take, from the arguments of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._special_inputs import INPUTS

Batch = dict[str, Any]
_ROWS, _LENGTH, _FRAMES, _GRID = 2, 8, 64, 4


def candidates(model: Any) -> Iterator[Batch]:
    """Best first. The model's own errors tell which of them it takes."""
    if special := INPUTS.get(model.config.model_type):
        yield special()
    parameters = inspect.signature(model.forward).parameters
    for batch in _main_inputs(model, set(parameters)):
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        names = [*required, "bbox"]
        if getattr(model.config, "is_encoder_decoder", False):
            names.append("decoder_input_ids")
        if type(model).__name__.endswith("ForCTC"):
            names.append("labels")
        batch = {name: _OTHERS[name]() for name in names if name in _OTHERS} | batch | {"use_cache": False}
        yield {name: value for name, value in batch.items() if name in parameters}


def _main_inputs(model: Any, parameters: set[str]) -> Iterator[Batch]:
    config, main = model.config, model.main_input_name
    text = {"input_ids": _tokens(), "attention_mask": torch.ones(_ROWS, _LENGTH, dtype=torch.long)}
    text["attention_mask"][0, -2:] = 0
    if "input_ids" not in parameters:
        text = {}
    elif main == "input_ids" and "return_loss" not in parameters:  # two towers need both inputs
        yield text
    if parameters & {"grid_thw", "spatial_shapes"}:
        yield text | _patches(config, parameters)
    if "pixel_values" in parameters:
        yield from (text | images for images in _images(config))
    if "input_features" in parameters:
        yield from _spectrograms(config)
    if "input_values" in parameters:
        bands = _setting(config, "num_mel_bins", 0)
        shapes = (
            [(config.max_length, bands)] if bands and hasattr(config, "max_length") else [(2000,), (1, 2000)]
        )
        yield from ({"input_values": torch.randn(_ROWS, *shape)} for shape in shapes)
    if "past_values" in parameters:
        channels = _setting(config, "num_input_channels", 1)
        yield {"past_values": torch.randn(_ROWS, _setting(config, "context_length", 32), channels)}


def _setting(config: Any, names: str, default: Any) -> Any:
    parts = [getattr(config, f"{part}_config", None) for part in ("vision", "audio", "encoder")]
    values = (getattr(owner, name, None) for owner in [*parts, config] for name in names.split())
    return next(filter(None, values), default)


def _tokens() -> Tensor:
    return torch.randint(3, 20, (_ROWS, _LENGTH))


def _images(config: Any) -> Iterator[Batch]:
    frames = [config.num_frames] if getattr(config, "num_frames", None) else []
    start = (_ROWS, *frames, _setting(config, "num_channels", 3))
    # Most often not the model's own size, so that its position embeddings are interpolated.
    yield {"pixel_values": torch.randn(*start, 96, 96), "interpolate_pos_encoding": True}
    size = _setting(config, "image_size", 64)
    height, width = (size, size) if isinstance(size, int) else size
    if height * width <= 256**2:
        yield {"pixel_values": torch.randn(*start, height, width)}


def _patches(config: Any, parameters: set[str]) -> Batch:
    size = 3 * _setting(config, "temporal_patch_size", 1) * _setting(config, "patch_size", 14) ** 2
    if "grid_thw" in parameters:
        patches = torch.randn(_GRID**2, size)
        return {
            "hidden_states": patches,
            "pixel_values": patches,
            "grid_thw": torch.tensor([[1, _GRID, _GRID]]),
        }
    return {
        "pixel_values": torch.randn(_ROWS, _GRID**2, size),
        "pixel_attention_mask": torch.ones(_ROWS, _GRID**2, dtype=torch.long),
        "spatial_shapes": torch.full((_ROWS, 2), _GRID),
    }


def _spectrograms(config: Any) -> Iterator[Batch]:
    bands = _setting(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim", 80)
    frames = 2 * min(_setting(config, "max_source_positions", _FRAMES), _FRAMES)
    mask = torch.ones(_ROWS, frames, dtype=torch.long)
    for shape in ((bands, frames), (frames, bands)):
        yield {
            "input_features": torch.randn(_ROWS, *shape),
            "attention_mask": mask,
            "input_features_mask": mask,
        }


_OTHERS: dict[str, Callable[[], Tensor]] = {
    "decoder_input_ids": _tokens,
    "qformer_input_ids": _tokens,
    "labels": lambda: torch.randint(3, 20, (_ROWS, 2)),
    "bbox": lambda: torch.tensor([1, 2, 5, 9]).repeat(_ROWS, _LENGTH, 1),
}
