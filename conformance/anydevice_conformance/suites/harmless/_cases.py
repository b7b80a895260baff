"""The table of features, and the cases that it gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ._families import FAMILIES
from ._trial import Case, Trial, Values
from .programs import derivatives, edits, everyday, introspection, neighbours, quantized, remote, tracing

_ALL = tuple(FAMILIES)
_FEW = ("sdpa", "bert", "llama")
_EAGER = ("llama_eager", "gemma2_eager")
_GENERATING = ("t5", "gpt2", "llama", "mistral", "gemma2_eager", "gpt_oss")


@dataclasses.dataclass(frozen=True)
class Feature:
    """A program, and the families that it runs on at each size, padded and not."""

    program: Callable[[Trial], Values]
    short: Sequence[str]
    long: Sequence[str] = ()
    long_batch: Sequence[str] = ()
    twelve_heads: Sequence[str] = ()
    paddings: Sequence[bool] = (False, True)
    # How far results may lie apart, as a share of their norm, where other operators gave them.
    tolerance: float = 1e-4
    # Python calls and memory are measured in a second run.
    runs_twice: bool = True

    @property
    def name(self) -> str:
        return self.program.__name__

    @property
    def topic(self) -> str:
        return self.program.__module__.rpartition(".")[2]


_TABLE = (
    Feature(
        everyday.training, _ALL, ("sdpa", "bert", "llama", "mistral", "gemma2_eager"), twelve_heads=["bert"]
    ),
    Feature(everyday.dropout, (*_FEW, "gpt2")),
    Feature(everyday.inference, _ALL, ("torch_encoder", "modernbert", "mistral"), ("bert", "llama")),
    Feature(everyday.inference_mode, _FEW, ("sdpa",)),
    Feature(everyday.generate, _GENERATING, ("llama", "mistral")),
    Feature(everyday.beam_search, ("llama",)),
    Feature(everyday.position_ids, ("bert", "gpt2", "llama", "mistral"), ("llama",)),
    Feature(everyday.two_segments, ("llama", "gpt2", "bert", "modernbert"), ("bert",)),
    Feature(everyday.repeated_positions, ("llama", "mistral")),
    Feature(everyday.own_mask, ("llama",)),
    Feature(everyday.autocast, (*_FEW, "gemma2_eager"), ("llama",), tolerance=2e-2),
    Feature(everyday.checkpointing, _FEW, ("sdpa",)),
    Feature(everyday.reentrant_checkpointing, _FEW),
    Feature(everyday.checkpointed_dropout, ("sdpa", "gpt2")),
    Feature(everyday.selective_checkpointing, _FEW, ("sdpa",)),
    Feature(everyday.trainer, ("llama",)),
    Feature(everyday.trainer_evaluation, ("bert", "llama")),
    Feature(derivatives.gradient_penalty, ("sdpa", "llama", *_EAGER), ("sdpa",)),
    Feature(derivatives.hessian_product, ("sdpa", "llama_eager"), ("sdpa",)),
    Feature(derivatives.forward_mode, ("sdpa", "llama", *_EAGER), ("sdpa",)),
    Feature(derivatives.batched_gradients, ("sdpa", "llama"), ("sdpa",)),
    Feature(derivatives.backward_twice, ("sdpa", "llama")),
    Feature(derivatives.output_in_place, ("sdpa",), ("sdpa",)),
    Feature(derivatives.per_sample_gradients, ("sdpa", "gpt2", "llama_eager"), ("sdpa",)),
    Feature(derivatives.functional_jvp, ("sdpa", "llama_eager")),
    Feature(tracing.fake_tensors, (*_FEW, "llama_eager"), ("sdpa", "llama")),
    Feature(tracing.meta_tensors, ("sdpa", "llama_eager"), ("sdpa",)),
    Feature(tracing.make_fx, ("sdpa", "llama_eager"), ("sdpa",)),
    Feature(tracing.export, ("sdpa", "llama")),
    Feature(tracing.jit_trace, _FEW, ("sdpa",)),
    Feature(tracing.compile_training, ("sdpa", "llama")),
    Feature(tracing.compile_inference, ("bert", "llama"), ("mistral",)),
    Feature(tracing.compile_many_classes, ("llama",), paddings=[True]),
    Feature(introspection.deepcopy, ("llama", "t5")),
    Feature(introspection.pickled, ("bert", "llama")),
    Feature(introspection.dill_from_main, ("llama",)),
    Feature(introspection.cloudpickle_from_main, ("llama",)),
    Feature(introspection.signatures, ("bert", "llama"), paddings=[False]),
    Feature(introspection.attributes, ("bert", "llama")),
    Feature(introspection.forward_hooks, ("bert", "llama", *_EAGER, "gpt_oss"), ("gemma2_eager",)),
    Feature(introspection.pre_hooks, ("bert", "llama", "gemma2_eager"), ("llama", "mistral")),
    Feature(introspection.output_attentions, _EAGER),
    Feature(introspection.saved_tensor_hooks, ("sdpa", "llama")),
    Feature(edits.edited_mask, ("t5", "llama"), paddings=[False]),
    Feature(edits.wrapped_forward, ("llama", "mistral"), paddings=[False]),
    Feature(edits.replaced_rotation, ("llama",)),
    Feature(edits.kept_gradients, ("llama", "sdpa")),
    Feature(edits.copied_mask, (), ("llama",), ("llama",), paddings=[True]),
    Feature(neighbours.lora, ("llama",)),
    Feature(quantized.cpu_inputs_in_4_bits, ("llama",), paddings=[False], tolerance=2e-2),
    # These make their own models.
    *(
        Feature(program, ("sdpa",), paddings=[False])
        for program in (
            edits.overwritten_norm_input,
            remote.remote_code,
            remote.remote_mps_branch,
            remote.remote_unused_cuda_call,
            remote.float64_writes,
            quantized.fp8_that_fits,
            quantized.mxfp4_that_fits,
            neighbours.denoising,
            neighbours.diffusion_transformers,
        )
    ),
    Feature(everyday.bert_base, (), runs_twice=False),
)
FEATURES = {feature.name: feature for feature in _TABLE}
CASES = [
    Case(feature.name, family, is_padded, size)
    for feature in _TABLE
    for size in ("short", "long", "long_batch", "twelve_heads")
    for family in getattr(feature, size)
    for is_padded in feature.paddings
]
# What a fix does only once, such as a probe, meets whichever program comes first in its process.
FIRST_IN_A_PROCESS = [
    Case(feature, "sdpa", is_padded=True, size="short")
    for feature in ("training", "selective_checkpointing", "make_fx")
]
BERT_BASE = Case("bert_base", "bert", is_padded=True, size="short")
