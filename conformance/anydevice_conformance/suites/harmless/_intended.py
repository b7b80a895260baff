"""The differences that fixes intend. Each has its bound, and excuses nothing else."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._families import FAMILIES
from ._meter import Costs
from ._trial import Case


@dataclasses.dataclass(frozen=True)
class Intended:
    fix: str
    applies: Callable[[Case, torch.device], bool]
    # At most this many calls more than stock, of each operator named.
    more_operators: Mapping[str, int] = dataclasses.field(default_factory=dict)
    more_syncs: Mapping[str, int] = dataclasses.field(default_factory=dict)
    more_python_calls: int = 0
    # Where stock's values are wrong: the fields that turn the case into one that stock gets right.
    values_of: Mapping[str, Any] | None = None
    values_of_cpu: bool = False
    # Where the right values take work that stock leaves out, so that its costs are no bound.
    does_more_work: bool = False

    def deducted_from(self, patched: Costs, stock: Costs) -> Costs:
        operators = (patched.operators - stock.operators) & Counter(self.more_operators)
        syncs = (patched.syncs - stock.syncs) & Counter(self.more_syncs)
        excess_calls = (patched.python_calls - stock.python_calls).elements()
        calls = Counter(itertools.islice(excess_calls, self.more_python_calls))
        return dataclasses.replace(
            patched,
            operators=patched.operators - operators,
            syncs=patched.syncs - syncs,
            python_calls=patched.python_calls - calls,
        )


def _is_transformers_4() -> bool:
    return importlib.metadata.version("transformers").startswith("4.")


def _loses_its_generator(case: Case, device: torch.device) -> bool:
    return case.feature == "checkpointed_dropout" and device.type not in ("cuda", "mlu")


def _rotates_in_half_precision(case: Case, device: torch.device) -> bool:
    is_rotary = FAMILIES[case.family].model_type in ("llama", "gemma2")
    return case.feature == "autocast" and is_rotary and device.type == "mps" and _is_transformers_4()


def _ignores_its_cap(case: Case, device: torch.device) -> bool:
    return case.family == "low_cap" and _is_transformers_4()


def _leaves_4_bits_on_the_cpu(case: Case, device: torch.device) -> bool:
    return case.feature == "cpu_inputs_in_4_bits" and device.type != "cuda"


def _counts_tokens_for_experts(case: Case, device: torch.device) -> bool:
    return device.type == "mps" and (case.family == "gpt_oss" or case.feature == "mxfp4_that_fits")


def _rounds_float64(case: Case, device: torch.device) -> bool:
    return case.feature == "float64_writes" and device.type != "cuda"


def _gives_positions_alone(case: Case, device: torch.device) -> bool:
    return case.feature == "position_ids" and not case.is_padded


def _compiles_with_positions(case: Case, device: torch.device) -> bool:
    return case.feature == "compile_inference" and not case.is_padded


_ONE_READ = {"_to_copy": 1}
_FINDING_SAMPLES = {"detach": 1, "sample_numbers": 1, "select": 1, "amax": 1, "add": 1}
_MASKING_SAMPLES = {"index": 2, "view": 4, "eq": 1, "bitwise_and": 1}
# No case calls a layer of experts more than eight times.
_COUNTING = dict.fromkeys(("_to_copy", "arange", "unsqueeze", "eq", "sum"), 8)
INTENDED = (
    # Whether samples are packed shows only in the values of the position ids.
    Intended("packed-samples", _gives_positions_alone, more_operators=_ONE_READ, more_syncs=_ONE_READ),
    # A compiled graph cannot branch on them, so it always looks.
    Intended("packed-samples", _compiles_with_positions, more_operators=_FINDING_SAMPLES | _MASKING_SAMPLES),
    # A hook must get the real mask, so each module is asked for its hooks before a large one is left unbuilt.
    Intended("attention-masks", lambda case, _: case.size == "long_batch", more_python_calls=400),
    Intended("checkpoint-rng", _loses_its_generator, values_of={"feature": "dropout"}),
    Intended("rotary-autocast", _rotates_in_half_precision, values_of_cpu=True),
    Intended("sdpa-softcap", _ignores_its_cap, values_of={"family": "low_cap_eager"}, does_more_work=True),
    Intended("experts-counting", _counts_tokens_for_experts, _COUNTING, more_python_calls=800),
    Intended("float64-on-cpu", _rounds_float64, does_more_work=True),
    Intended("quantized-load-device", _leaves_4_bits_on_the_cpu, values_of_cpu=True, does_more_work=True),
)


def intended_for(case: Case, device: torch.device) -> list[Intended]:
    return [entry for entry in INTENDED if entry.applies(case, device)]
