"""Quantized checkpoints that stay packed on the device: when they do, and how transformers is told."""

from __future__ import annotations

import contextlib
import copy
import functools
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from ... import _variables
from ..._messages import warn_once
from ...patching import Condition, Original, Patcher, fix
from .. import _triton
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend

# Our name in transformers' registry, and the attribute that marks a stock quantizer whose load we may take.
_METHOD, _CANDIDATE = "anydevice-packed", "_hf_anydevice_candidate"
_KINDS = ("awq", "compressed-tensors", "fp8", "gguf", "gptq", "mlx", "mxfp4", "mxfp8")
# The devices for which GPTQModel has kernels.
_GPTQMODEL_DEVICES = ("cuda", "mps")
_served: dict[Any, bool] = {}


class _Request(NamedTuple):
    kind: str
    settings: dict[str, Any]
    wants_expanded: bool
    device_map: Any


@fix(
    "packed-checkpoints",
    "transformers.modeling_utils",
    symptom="An MLX, AWQ or GPTQ checkpoint is refused, and one in GGUF, compressed-tensors, FP8 or MXFP4 "
    "is expanded to several times its size.",
    upstream=f"{SOURCE}/quantizers/auto.py",
    releases={"transformers": ">=5.27"},
)
def packed_checkpoints(modeling: Any, backend: Backend, patch: Patcher) -> None:
    from transformers.quantizers import auto

    @functools.cache
    def ours() -> Any:
        """Nothing more is imported or wrapped until a checkpoint needs it."""
        from ._packed import quantizer

        patch.set_item(auto.AUTO_QUANTIZER_MAPPING, _METHOD, quantizer.PackedQuantizer)
        patch.set_item(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, _METHOD, quantizer.PackedConfig)
        serve_packed_models(modeling, patch)
        return quantizer

    def new_quantizer(request: _Request, stays_packed: bool = True) -> Any:
        return ours().PackedQuantizer(
            ours().PackedConfig(_METHOD, request.kind, request.settings, stays_packed)
        )

    @patch.around(auto, "get_hf_quantizer")
    def choose(
        original: Original, config: Any, asked: Any, device_map: Any, *rest: Any, **options: Any
    ) -> Any:
        request = _request(config, asked, device_map, options.get("gguf_file"))
        if request is None or not backend.is_available():
            return original(config, asked, device_map, *rest, **options)
        if _is_refused_by_stock(request, backend):
            ours()
            stays_packed = _refused_stays_packed(request)
            fields = {"kind": request.kind, "settings": request.settings, "stays_packed": stays_packed}
            config.quantization_config = {"quant_method": _METHOD, **fields}
            return original(config, None, device_map, *rest, **options)
        quantizer, config, device_map = original(config, asked, device_map, *rest, **options)
        has_kernels = request.kind in ("awq", "gptq") or (
            request.kind.endswith(("fp8", "fp4")) and not quantizer.quantization_config.dequantize
        )
        if not has_kernels:
            setattr(quantizer, _CANDIDATE, request._replace(device_map=device_map))
        return quantizer, config, device_map

    # Whether the expanded model would fit is known only now, when transformers already holds its quantizer.
    @patch.around(auto.HfQuantizer, "preprocess_model")
    def take_if_large(original: Original, self: Any, model: Any, **options: Any) -> Any:
        if (request := vars(self).pop(_CANDIDATE, None)) is None:
            return original(self, model, **options)
        from ...memory.packed.files import check_safetensors

        paths = options.get("checkpoint_files") or []
        for path in (path for path in paths if path.endswith(".safetensors")):
            check_safetensors(path)
        is_wanted = paths and _stays_packed(request, _expanded_bytes(model), backend)
        if is_wanted and _prepares(quantizer := new_quantizer(request), model, paths):
            return _become(self, quantizer)
        return original(self, model, **options)

    @patch.around(modeling.PreTrainedModel, "_load_pretrained_model")
    def load(
        original: Original, model: Any, tensors: Any, paths: Any, load_config: Any, **options: Any
    ) -> Any:
        quantizer = load_config.hf_quantizer
        # Plain float8 is not declared anywhere: only the files show it.
        if quantizer is None and tensors is None and load_config.device_mesh is None and _holds_float8(paths):
            request = _Request("float8", {}, load_config.dtype.itemsize == 1, load_config.device_map)
            is_wanted = backend.is_available() and _stays_packed(request, _expanded_bytes(model), backend)
            if is_wanted and _prepares(candidate := new_quantizer(request), model, paths):
                model.hf_quantizer = quantizer = candidate
        if getattr(quantizer, "plan", None) is None:
            return original(model, tensors, paths, load_config, **options)
        return quantizer.load(original, model, load_config, **options)

    _look_for_kernels(auto, backend, patch)
    _take_gguf(auto.GgufHfQuantizer, new_quantizer, backend, patch)


def _request(config: Any, asked: Any, device_map: Any, gguf_file: str | None) -> _Request | None:
    def as_dict(settings: Any) -> dict[str, Any]:
        if not hasattr(settings, "to_dict"):
            return dict(settings or {})
        # Not every configuration writes this out.
        return settings.to_dict() | ({"dequantize": True} if getattr(settings, "dequantize", False) else {})

    def method(settings: dict[str, Any]) -> str:
        named = settings.get("quant_method") or ("mlx" if {"bits", "group_size"} <= settings.keys() else "")
        return str(getattr(named, "value", named)).strip().lower()

    # Early releases of mlx-lm wrote only `quantization`.
    places = (config, "quantization_config"), (config.get_text_config(decoder=True), "quantization_config")
    found = (getattr(*place, None) for place in (*places, (config, "quantization")))
    stored = next((one for one in found if isinstance(one, dict) or hasattr(one, "to_dict")), None)
    # A model that is split over several processes needs real parameters.
    if (stored is None and gguf_file is None) or getattr(config, "distributed_config", None):
        return None
    settings, wishes = as_dict(stored), as_dict(asked)
    kind = "gguf" if gguf_file else method(settings)
    # transformers explains why another kind of configuration cannot be combined with this checkpoint.
    is_combined = kind != "mlx" and method(wishes).replace("mxfp8", "fp8") not in (
        "",
        kind.replace("mxfp8", "fp8"),
    )
    if kind not in _KINDS or is_combined or (kind == "mlx" and method(wishes)):
        return None
    wants_expanded = any(
        one.get("dequantize") or one.get("run_compressed") is False for one in (settings, wishes)
    )
    return _Request(kind, {} if gguf_file else settings, wants_expanded, device_map)


def _is_refused_by_stock(request: _Request, backend: Backend) -> bool:
    is_on_device = _is_on_device(request.device_map, backend)
    if request.kind in ("awq", "gptq"):
        is_installed = find_spec("gptqmodel") and (request.kind == "awq" or find_spec("optimum"))
        serves = is_installed and (backend.device_type in _GPTQMODEL_DEVICES or not is_on_device)
        return not (serves and _refused_stays_packed(request))
    if request.kind == "compressed-tensors":
        groups = [
            one for one in (request.settings.get("config_groups") or {}).values() if isinstance(one, dict)
        ]
        weights = [group.get("weights") or {} for group in groups]
        is_float8 = any((one.get("type"), one.get("num_bits")) == ("float", 8) for one in weights)
        return not find_spec("compressed_tensors") or (
            is_float8 and is_on_device and not backend.converts_float8
        )
    return request.kind == "mlx"


def _is_on_device(device_map: Any, backend: Backend) -> bool:
    """A model with no device map is usually moved there next."""
    return not isinstance(device_map, dict) or any(map(backend.owns, device_map.values()))


def _expanded_bytes(model: Any) -> int:
    tied = model.all_tied_weights_keys
    return sum(weight.nbytes for name, weight in model.named_parameters() if name not in tied)


def _refused_stays_packed(request: _Request) -> bool:
    """Of a checkpoint that stock cannot load."""
    return not request.wants_expanded and _variables.keeps_weights_packed(default=True)


def _stays_packed(request: _Request, expanded_bytes: int, backend: Backend) -> bool:
    """Of a checkpoint that stock can load."""
    if request.wants_expanded or not _is_on_device(request.device_map, backend):
        return False
    memory = backend.memory()
    return _variables.keeps_weights_packed(default=memory is not None and expanded_bytes > memory.total / 2)


def _holds_float8(paths: list[str] | None) -> bool:
    if not paths or not paths[0].endswith(".safetensors"):
        return False
    from ...memory.packed.files import safetensors_header

    return any(b'"F8_E' in safetensors_header(path)[0] for path in paths)


def _prepares(quantizer: Any, model: Any, paths: list[str]) -> bool:
    """False if the checkpoint uses something that only stock can read."""
    from ...memory.packed.files import Unserved

    try:
        quantizer.preprocess_model(model, checkpoint_files=paths)
    except Unserved as reason:
        warn_once(f"this checkpoint cannot stay packed, and is left to transformers: {reason}")
        return False
    return True


def _become(stock: Any, quantizer: Any) -> None:
    """`from_pretrained` goes on with the object that it holds, so that is made into ours."""
    stock.__class__, stock.__dict__ = type(quantizer), vars(quantizer)


def _look_for_kernels(auto: Any, backend: Backend, patch: Patcher) -> None:
    def validate(original: Original, self: Any, *arguments: Any, **options: Any) -> None:
        # transformers would take a Radeon's gfx number for NVIDIA's compute capability.
        if self.pre_quantized and backend.is_available():
            has_hardware = isinstance(self, auto.Mxfp4HfQuantizer) or backend.has_fp8_hardware()
            if not (has_hardware and _triton.serves("kernels", backend.device_type)):
                self.quantization_config.dequantize = True
        original(self, *arguments, **options)

    for quantizer in (auto.FineGrainedFP8HfQuantizer, auto.Mxfp4HfQuantizer):
        patch.around(quantizer, "validate_environment")(validate)


def _take_gguf(stock: Any, new_quantizer: Any, backend: Backend, patch: Patcher) -> None:
    """The choice waits for the dtype, and stock reads the header only if the load stays its own."""
    from transformers import modeling_gguf_pytorch_utils as legacy
    from transformers.integrations.gguf import kernels, reader

    @patch.around(stock, "read_header")
    def wait(original: Original, self: Any, path: str) -> None:
        if not hasattr(self, _CANDIDATE):
            return original(self, path)
        setattr(self, _CANDIDATE, (getattr(self, _CANDIDATE), path))

    @patch.around(stock, "update_dtype")
    def decide(original: Original, self: Any, dtype: Any) -> Any:
        if not hasattr(self, _CANDIDATE):
            return original(self, dtype)
        import torch

        from ._packed.gguf import GgufFile, NewerType

        request, path = vars(self).pop(_CANDIDATE)
        chosen = dtype or torch.get_default_dtype()
        with contextlib.suppress(NewerType):
            file = GgufFile(path)
            if not file.is_read_by_stock:
                _become(self, new_quantizer(request, _refused_stays_packed(request)))
                return chosen
            if file.types and _stays_packed(request, file.elements * chosen.itemsize, backend):
                # Stock's kernels are faster, but cannot train. So the switch still chooses our layers.
                is_asked = _variables.keeps_weights_packed(default=False)
                if is_asked or not (file.has_conversions and kernels.get_gguf_kernel()):
                    _become(self, new_quantizer(request))
                    return chosen
        self.read_header(path)
        if not self.supported and _is_on_device(request.device_map, backend):
            # Stock expands this file, and would still refuse to train or save the model as a quantized one.
            self.quantization_config = copy.copy(self.quantization_config)
            self.quantization_config.dequantize = True
        return original(self, dtype)

    def name_the_damage(original: Original, path: str, **options: Any) -> Any:
        try:
            return original(path, **options)
        except Exception:
            from ._packed.gguf import read_header

            read_header(path)
            raise

    patch.around(reader, "read_gguf_metadata")(name_the_damage)
    patch.around(legacy, "load_gguf_checkpoint")(name_the_damage)


def serve_packed_models(modeling: Any, patch: Patcher) -> None:
    """Whichever fix first packs a model installs these wrappers."""
    if modeling in _served:
        return
    patch.set_item(_served, modeling, True)
    from transformers import trainer_utils

    from ...memory.packed import layers
    from ._packed.quantizer import PackedQuantizer
    from ._packed.saving import to_save

    @patch.around(modeling.PreTrainedModel, "_finalize_model_loading")
    def finalize(original: Original, model: Any, *rest: Any) -> Any:
        with layers.lending(layers.packed_layers(model)):
            return original(model, *rest)

    @patch.around(modeling, "accelerate_dispatch")
    def dispatch(original: Original, model: Any, *rest: Any) -> Any:
        *others, offloads_buffers = rest
        return original(model, *others, offloads_buffers or bool(layers.packed_layers(model)))

    @patch.around(modeling.PreTrainedModel, "save_pretrained")
    def save(original: Original, self: Any, directory: Any, **options: Any) -> Any:
        if isinstance(getattr(self, "hf_quantizer", None), PackedQuantizer) or layers.packed_layers(self):
            self, options = to_save(self, options)
        return original(self, directory, **options)

    @patch.around(trainer_utils, "validate_quantization_for_training")
    def expand_what_is_trained(original: Original, model: Any) -> None:
        for layer in layers.packed_layers(model):
            if any(layer.matrix(name).sample.requires_grad for name in layer.packed_names):
                warn_once(
                    "packed weights that are not frozen are expanded, so that they can be trained. "
                    "To keep them packed, train an adapter such as LoRA."
                )
                layers.unpack(layer)
        original(model)


@fix(
    "float8-loading",
    "transformers.modeling_utils",
    symptom="A checkpoint that holds float8 raises when it is loaded onto the device.",
    upstream=f"{SOURCE}/core_model_loading.py",
    when=[Condition(lambda backend: not backend.converts_float8, "this device converts float8")],
    releases={"transformers": ">=5.27"},
)
def float8_loading(_: Any, backend: Backend, patch: Patcher) -> None:
    from transformers import core_model_loading
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    @patch.around(core_model_loading, "_materialize_copy")
    def cast_on_the_host(original: Original, tensor: Any, device: Any = None, dtype: Any = None) -> Any:
        tensor = tensor[...]
        if dtype is not None and tensor.is_floating_point() and tensor.element_size() == 1 != dtype.itemsize:
            tensor = tensor.cpu().to(dtype)
        return original(tensor, device=device, dtype=dtype)

    @patch.around(FineGrainedFP8HfQuantizer, "update_weight_conversions")
    def expand_on_the_host(original: Original, self: Any, conversions: Any, model: Any) -> Any:
        conversions = original(self, conversions, model)
        for conversion in conversions:
            if self in (getattr(op, "hf_quantizer", None) for op in getattr(conversion, "operations", ())):
                conversion.force_cpu = True
        return conversions
