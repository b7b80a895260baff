"""Upstream's common model tests, for ten families."""

from __future__ import annotations

import os
import unittest
from typing import Any

import pytest
import torch

from . import _families, _mixin

ModelTesterMixin = _mixin.load()
DEVICE = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"]

# Those in which the device plays a part. A release that lacks one goes without it.
_CHOSEN = {
    "test_batching_equivalence",
    "test_can_load_with_device_context_manager",
    "test_cpu_offload",
    "test_determinism",
    "test_disk_offload_safetensors",
    "test_eager_matches_batched_and_grouped_inference_0_fp16",
    "test_eager_matches_batched_and_grouped_inference_1_fp32",
    "test_eager_matches_sdpa_inference_0_float16",
    "test_eager_matches_sdpa_inference_2_float32",
    "test_eager_matches_sdpa_inference_00_fp16_pad_left_sdpa_kernels",
    "test_eager_matches_sdpa_inference_09_fp32_pad_left",
    "test_eager_matches_sdpa_inference_21_bf16_pad_right",
    "test_hidden_states_output",
    "test_inputs_embeds_matches_input_ids",
    "test_model_parallelism",
    "test_resize_tokens_embeddings",
    "test_retain_grad_hidden_states_attentions",
    "test_save_load",
    "test_training",
    "test_training_gradient_checkpointing_use_reentrant",
    "test_training_gradient_checkpointing_use_reentrant_false",
    "test_training_gradient_checkpointing_use_reentrant_true",
}


class _Tester:
    """What the mixin asks of a model's tester."""

    is_training = True
    batch_size = _families.BATCH
    seq_length = decoder_seq_length = encoder_seq_length = _families.LENGTH
    vocab_size = _families.VOCABULARY
    hidden_size = _families.WIDTH
    num_hidden_layers = _families.LAYERS
    num_attention_heads = _families.HEADS

    def __init__(self, family: _families.Family) -> None:
        self._family = family

    def get_config(self) -> Any:
        return self._family.config()

    def prepare_config_and_inputs_for_common(self) -> tuple[Any, dict[str, torch.Tensor]]:
        return self.get_config(), {name: tensor.to(DEVICE) for name, tensor in self._family.batch().items()}


def _test_flash_attention_matches_eager(self: Any) -> None:
    """Upstream's comparison, which its own test reaches only if the flash_attn package is installed."""
    if DEVICE == "cpu" or not hasattr(self, "flash_attn_inference_equivalence"):
        self.skipTest("needs an accelerator and transformers 4.57")
    self.flash_attn_inference_equivalence("flash_attention_2", padding_side="left")


def _prepare_for_class(
    self: Any, inputs: dict[str, Any], model_class: Any, return_labels: bool = False
) -> Any:
    inputs = ModelTesterMixin._prepare_for_class(self, inputs, model_class, return_labels)
    if return_labels and "labels" not in inputs:  # the mixin makes none for speech to text
        inputs["labels"] = inputs["decoder_input_ids"]
    return inputs


def _test_case(name: str, family: _families.Family) -> type:
    def setUp(self: Any) -> None:
        torch.manual_seed(0)
        self.model_tester = _Tester(family)

    has_tokens = family.model_class.main_input_name == "input_ids"
    members = {
        "setUp": setUp,
        "_prepare_for_class": _prepare_for_class,
        "test_flash_attention_matches_eager": _test_flash_attention_matches_eager,
        "test_resize_embeddings": has_tokens,
        "pytestmark": pytest.mark.feature(name),
        "all_model_classes": (family.model_class,),
        "is_encoder_decoder": family.config().is_encoder_decoder,
        **{test: None for test in dir(ModelTesterMixin) if _is_left_out(test)},
    }
    return type(name, (ModelTesterMixin, unittest.TestCase), members)


def _is_left_out(name: str) -> bool:
    is_test = name.startswith("test_") and callable(getattr(ModelTesterMixin, name))
    return is_test and name not in _CHOSEN


globals().update({name: _test_case(name, family) for name, family in _families.FAMILIES.items()})
