"""Programs that trace a model. The meter would disturb a tracer, so they count only what the graph runs."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._trial import Trial, Values, step

_CLASSES = 10  # dynamo gives up on a code object after eight versions


class _Logits(torch.nn.Module):
    """Tracers want tensors by position, and a tensor back."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        inputs = trial.positioned_batch()
        self.model = trial.model(use_cache=False).eval()
        self.names, self.example = tuple(inputs), tuple(inputs.values())
        # Other tokens, which a graph that holds the example's values would get wrong.
        self.other = (self.example[0].roll(1, -1), *self.example[1:])

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def _replayed(trial: Trial, graph: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Values:
    with trial.meter, torch.no_grad():
        return {"logits": graph(*inputs)}


def make_fx(trial: Trial) -> Values:
    from torch.fx.experimental import proxy_tensor

    logits = _Logits(trial)
    return _replayed(trial, proxy_tensor.make_fx(logits)(*logits.example), logits.other)


def export(trial: Trial) -> Values:
    logits = _Logits(trial)
    program = torch.export.export(logits, logits.example, strict=False)
    # An exported program must load where only torch is installed.
    libraries = {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}
    return {**_replayed(trial, program.module(), logits.other), "operator libraries": sorted(libraries)}


def jit_trace(trial: Trial) -> Values:
    logits = _Logits(trial)
    traced = torch.jit.trace(logits, logits.example, check_trace=False)
    # TorchScript's interpreter cannot run under the meter, so the graph is read instead.
    kinds = [node.kind() for node in traced.inlined_graph.nodes()]
    trial.meter.costs.operators.update(kind[6:] for kind in kinds if kind.startswith("aten::"))
    with torch.no_grad():
        return {"logits": traced(*logits.other), "calls into Python": kinds.count("prim::PythonOp")}


def fake_tensors(trial: Trial) -> Values:
    from torch._subclasses.fake_tensor import FakeTensorMode

    model, inputs = trial.model().eval(), trial.positioned_batch()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        logits = model(**{name: mode.from_tensor(tensor) for name, tensor in inputs.items()})[0]
    return {"logits": (*logits.shape, logits.dtype, logits.device.type == trial.device.type)}


def meta_tensors(trial: Trial) -> Values:
    inputs = {name: tensor.to("meta") for name, tensor in trial.positioned_batch().items()}
    values = step(trial.model().to("meta"), inputs)
    return {"shapes": [(*tensor.shape, tensor.dtype) for tensor in (values["output"], *values["gradients"])]}


def _counting_compiler(trial: Trial) -> Callable[..., Any]:
    """The backend "eager", with the meter on while a graph runs."""

    def compiler(graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            with trial.meter:
                return graph(*arguments)

        return run

    return compiler


def compile_training(trial: Trial) -> Values:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_compiler

    torch._dynamo.reset_code_caches()
    aot_eager = aot_autograd(fw_compiler=make_boxed_compiler(_counting_compiler(trial)))
    model = torch.compile(trial.model(use_cache=False), fullgraph=True, backend=aot_eager)
    return step(model, trial.labelled_batch())


def compile_inference(trial: Trial) -> Values:
    torch._dynamo.reset_code_caches()
    model = trial.model(use_cache=False).eval()
    compiled = torch.compile(model, fullgraph=True, backend=_counting_compiler(trial))
    with torch.no_grad():
        return {"logits": compiled(**trial.positioned_batch())[0]}


def compile_many_classes(trial: Trial) -> Values:
    import transformers

    def forward(self: Any, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return input_ids * self.factor if attention_mask is None else attention_mask * self.factor

    torch._dynamo.reset_code_caches()
    inputs, outputs = trial.batch(), []
    for factor in range(_CLASSES):
        # Code of its own, as if each class had been typed out.
        code = forward.__code__.replace(co_name=f"forward_{factor}")
        own_forward = types.FunctionType(code, globals(), argdefs=forward.__defaults__)
        members = {"forward": own_forward, "factor": factor, "config_class": transformers.PretrainedConfig}
        model = type(f"Scaled{factor}", (transformers.PreTrainedModel,), members)(
            transformers.PretrainedConfig()
        )
        outputs.append(
            torch.compile(model.forward, fullgraph=True, backend=_counting_compiler(trial))(**inputs)
        )
    return {"outputs": outputs}
