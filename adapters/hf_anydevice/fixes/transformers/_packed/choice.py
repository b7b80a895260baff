"""Decides whether a quantized checkpoint stays packed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from .... import _variables
from ...._messages import warn_once

if TYPE_CHECKING:
    from ....backends import Backend

# The attribute that marks a stock quantizer whose load we may take.
CANDIDATE = "_hf_anydevice_candidate"
_KINDS = ("awq", "compressed-tensors", "fp8", "gguf", "gptq", "mlx", "mxfp4", "mxfp8")
# The devices for which GPTQModel has kernels.
_GPTQMODEL_DEVICES = ("cuda", "mps")


class Request(NamedTuple):
    kind: str
    settings: dict[str, Any]
    wants_expanded: bool
    device_map: Any


def read_request(config: Any, asked: Any, device_map: Any, gguf_file: str | None) -> Request | None:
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
    return Request(kind, {} if gguf_file else settings, wants_expanded, device_map)


def is_refused_by_stock(request: Request, backend: Backend) -> bool:
    is_on_device = goes_to_device(request.device_map, backend)
    if request.kind in ("awq", "gptq"):
        is_installed = find_spec("gptqmodel") and (request.kind == "awq" or find_spec("optimum"))
        serves = is_installed and (backend.device_type in _GPTQMODEL_DEVICES or not is_on_device)
        return not (serves and packs_what_stock_refuses(request))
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


def goes_to_device(device_map: Any, backend: Backend) -> bool:
    """A model with no device map is usually moved there next."""
    return not isinstance(device_map, dict) or any(map(backend.owns, device_map.values()))


def expanded_size(model: Any) -> int:
    tied = model.all_tied_weights_keys
    return sum(weight.nbytes for name, weight in model.named_parameters() if name not in tied)


def packs_what_stock_refuses(request: Request) -> bool:
    return not request.wants_expanded and _variables.keeps_weights_packed(default=True)


def packs_what_stock_loads(request: Request, expanded_bytes: int, backend: Backend) -> bool:
    if request.wants_expanded or not goes_to_device(request.device_map, backend):
        return False
    memory = backend.memory()
    return _variables.keeps_weights_packed(default=memory is not None and expanded_bytes > memory.total / 2)


def holds_float8(paths: list[str] | None) -> bool:
    if not paths or not paths[0].endswith(".safetensors"):
        return False
    from ....memory.packed.files import safetensors_header

    return any(b'"F8_E' in safetensors_header(path)[0] for path in paths)


def prepares(quantizer: Any, model: Any, paths: list[str]) -> bool:
    """False if the checkpoint uses something that only stock can read."""
    from ....memory.packed.files import Unserved

    try:
        quantizer.preprocess_model(model, checkpoint_files=paths)
    except Unserved as reason:
        warn_once(f"this checkpoint cannot stay packed, and is left to transformers: {reason}")
        return False
    return True


def become(stock: Any, quantizer: Any) -> None:
    """`from_pretrained` goes on with the object that it holds, so that is made into ours."""
    stock.__class__, stock.__dict__ = type(quantizer), vars(quantizer)
