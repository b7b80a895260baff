"""Devices in torch's plug-in slot that transformers and accelerate do not know by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import get_max_memory
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

_TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
_SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _on_a_plugin(device: torch.device) -> Iterator[None]:
    if device.type != torch._C._get_privateuse1_backend_name() or device.type == "mlu":
        pytest.skip("for plug-in devices that upstream does not know")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def llama() -> Any:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, **_HEADS)).eval()


@pytest.mark.fix("plugin-device-queries", fails_with="AttributeError: .*'is_available'")
def test_the_plugin_says_what_devices_it_has(device: torch.device) -> None:
    module = getattr(torch, device.type)
    assert module.is_available()
    with pytest.raises((RuntimeError, IndexError)):
        torch.ones(1, device=torch.device(device.type, module.device_count()))
    torch.ones(1, device=torch.device(device.type, module.device_count() - 1))


@pytest.mark.fix("plugin-device-queries", fails_with="AttributeError: .*'is_available'")
def test_a_loader_asked_to_pin_gives_its_batches() -> None:
    loader = DataLoader(TensorDataset(torch.arange(4)), batch_size=2, pin_memory=True)
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2, 3]]


@pytest.mark.fix("kernel-errata", fails_with="Tensor-likes are not equal")
def test_the_first_operand_is_promoted(device: torch.device) -> None:
    def results(counts: torch.Tensor) -> list[torch.Tensor]:
        flags = counts > 2
        mixed = [
            flags + counts,
            flags + 1,
            flags + 0.5,
            counts + flags,
            torch.add(flags, 2, out=counts.clone()),
        ]
        bounded = [counts.clamp(1.5, 3.5), counts.clamp(1, 3), counts.clamp_min(1.5), counts.clamp_max(2.5)]
        hardtanh = torch.nn.functional.hardtanh
        bounded += [
            hardtanh(counts),
            hardtanh(counts, 0.5, 2.5),
            hardtanh(counts + 0, 0.5, 2.5, inplace=True),
        ]
        return [result.cpu() for result in mixed + bounded]

    if device.type != "vulkan":
        pytest.skip("the suite `kernels` tries other devices")
    torch.testing.assert_close(results(torch.arange(5).to(device)), results(torch.arange(5)))


@pytest.mark.fix("plugin-autocast-query", fails_with="Tried to use AMP")
def test_autocast_can_be_switched_off(device: torch.device) -> None:
    ones = torch.ones(2, 2, device=device)
    with torch.autocast(device.type, enabled=False):
        assert (ones @ ones).dtype == torch.float32
    for dtype in getattr(torch, device.type).get_amp_supported_dtype():
        with torch.autocast(device.type, dtype):
            assert (ones @ ones).dtype == dtype


@pytest.mark.fix("plugin-random-state", fails_with="Tensor-likes are not close")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(device: torch.device, reentrant: bool) -> None:
    def drop_and_square(values: torch.Tensor) -> torch.Tensor:
        kept = torch.nn.functional.dropout(values, 0.5)
        return kept * kept

    ones = torch.ones(256, device=device, requires_grad=True)
    first = checkpoint(drop_and_square, ones, use_reentrant=reentrant)
    second = checkpoint(drop_and_square, ones, use_reentrant=reentrant)
    (first + second).sum().backward()
    assert ones.grad is not None
    torch.testing.assert_close(ones.grad.cpu(), 2 * (first + second).detach().cpu())
    later = drop_and_square(ones)
    assert len({tuple(output.tolist()) for output in (first, second, later)}) == 3, "a mask was used twice"


@pytest.mark.fix("plugin-random-state", fails_with="AttributeError: .*'get_rng_state'")
def test_a_saved_generator_state_gives_the_same_numbers(device: torch.device) -> None:
    module = getattr(torch, device.type)
    state = module.get_rng_state()
    drawn = torch.rand(8, device=device).tolist()
    assert torch.rand(8, device=device).tolist() != drawn
    module.set_rng_state(state)
    assert torch.rand(8, device=device).tolist() == drawn


@pytest.mark.fix("plugin-random-state", fails_with="AttributeError: .*'get_rng_state'")
def test_reading_the_generators_state_changes_no_number(device: torch.device) -> None:
    def draws(between: Callable[[], object]) -> list[Any]:
        torch.manual_seed(3)
        return [(between(), torch.randn(4, device=device).tolist())[1] for _ in range(3)]

    assert draws(getattr(torch, device.type).get_rng_state) == draws(lambda: None)


@pytest.mark.fix("plugin-integer-histogram", fails_with="NotImplementedError: .*histogram")
@pytest.mark.parametrize("first", [0, 2**25])
def test_integers_are_counted(device: torch.device, first: int) -> None:
    values = (first + torch.tensor([0, 2, 2, 3, 3, 3], dtype=torch.int32)).to(device)
    counts = torch.histc(values, bins=4, min=first, max=first + 4)
    assert (counts.tolist(), counts.dtype, counts.device) == ([1, 0, 2, 3], torch.int32, device)


@pytest.mark.fix("plugin-integer-histogram", fails_with="NotImplementedError: .*histogram")
def test_a_mixture_of_experts_gives_the_cpus_loss(device: torch.device) -> None:
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**_SIZES, **_HEADS, num_local_experts=4, output_router_logits=True)
    model = transformers.MixtralForCausalLM(config).eval()
    expected = model(_TOKENS, labels=_TOKENS).loss
    tokens = _TOKENS.to(device)
    torch.testing.assert_close(model.to(device)(tokens, labels=tokens).loss.cpu(), expected)


@pytest.mark.fix("kernel-errata", fails_with="RuntimeError: Ignore index")
@pytest.mark.parametrize("ignored", [-100, 0])
def test_the_loss_leaves_out_ignored_labels(device: torch.device, ignored: int) -> None:
    def loss_and_gradient(place: torch.device | str) -> list[torch.Tensor]:
        scores = torch.arange(120.0).sin().view(3, 40).to(place).requires_grad_()
        labels = torch.tensor([7, ignored, 30]).to(place)
        loss = torch.nn.functional.cross_entropy(scores, labels, ignore_index=ignored)
        return [loss.cpu(), torch.autograd.grad(loss, scores)[0].cpu()]

    torch.testing.assert_close(loss_and_gradient(device), loss_and_gradient("cpu"))


@pytest.mark.fix("kernel-errata", fails_with="RuntimeError: dim does not match shape")
def test_a_new_cache_can_be_extended(device: torch.device) -> None:
    keys = torch.arange(12.0).view(1, 2, 2, 3)
    cache = torch.cat([torch.tensor([], device=device), keys.to(device), keys.to(device)], dim=-2)
    assert torch.equal(cache.cpu(), torch.cat([keys, keys], dim=-2))


@pytest.mark.fix("kernel-errata")
def test_integers_become_floats_in_arithmetic(device: torch.device) -> None:
    counts = torch.tensor([1, 3]).to(device)
    results = [counts / 2, counts * 0.5, counts + 0.5, 1.5 - counts]
    assert [result.tolist() for result in results] == [[0.5, 1.5], [0.5, 1.5], [1.5, 3.5], [0.5, -1.5]]
    assert (counts * 2 + 1).dtype == torch.int64


@pytest.mark.fix("kernel-errata")
def test_a_linear_layer_can_be_checkpointed(device: torch.device) -> None:
    layer = torch.nn.Linear(2, 1).to(device)
    checkpoint(layer, torch.tensor([[1.0, 2.0]]).to(device), use_reentrant=False).sum().backward()
    assert layer.weight.grad is not None
    assert layer.weight.grad.tolist() == [[1, 2]]


@pytest.mark.fix("kernel-errata", fails_with="NotImplementedError: .*getPinnedMemoryAllocator")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_copies_keep_their_values(device: torch.device, half: torch.dtype) -> None:
    values = torch.tensor([0.5, -3.0]).to(device).to(half).float()
    assert values.device == device
    on_host = values.to("cpu", non_blocking=True)
    getattr(torch, device.type).synchronize()
    assert on_host.tolist() == [0.5, -3.0]


@pytest.mark.fix("plugin-tied-weights", fails_with="assert Parameter .* is Parameter")
def test_moving_a_model_keeps_its_ties_and_its_optimizer(device: torch.device) -> None:
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    second.weight = weight = first.weight
    model = torch.nn.Sequential(first, second)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = weight.tolist()
    model.to(device)(torch.ones(1, 2, device=device)).sum().backward()
    optimizer.step()
    model.cpu()
    assert first.weight is second.weight is weight
    assert weight.tolist() != before


@pytest.mark.fix("plugin-safetensors", fails_with="SafetensorError: device .* is invalid")
def test_safetensors_are_read_onto_the_device(device: torch.device, tmp_path: Path) -> None:
    weight = torch.arange(6.0).view(2, 3)
    safetensors.torch.save_file({"weight": weight}, path := tmp_path / "weights.safetensors", {"by": "us"})
    loaded = safetensors.torch.load_file(path, device=str(device))["weight"]
    assert (loaded.device, loaded.tolist()) == (device, weight.tolist())
    with safetensors.safe_open(path, framework="pt", device=str(device)) as file:
        assert isinstance(file, safetensors.safe_open)
        assert (file.keys(), file.metadata()) == (["weight"], {"by": "us"})
        row = file.get_slice("weight")[1:]
    assert (row.device, row.tolist()) == (device, [[3, 4, 5]])


@pytest.mark.fix("plugin-accelerator-module", fails_with="RuntimeError: .*not a DeviceAllocator")
def test_accelerator_frees_memory(device: torch.device) -> None:
    assert Accelerator().free_memory(torch.ones(1, device=device)) == [None]


@pytest.mark.fix("plugin-accelerator-device", fails_with="assert device.* == device.*Accelerator")
def test_accelerator_chooses_the_device_unless_told_otherwise(device: torch.device) -> None:
    assert Accelerator().device == device
    AcceleratorState._reset_state(reset_partial_state=True)
    assert Accelerator(cpu=True).device.type == "cpu"


@pytest.mark.fix("plugin-trainer-device", fails_with=r"assert device\(type='cpu'\) ==")
def test_trainer_chooses_the_device_unless_told_otherwise(
    device: torch.device, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    assert _arguments(tmp_path).device == device
    assert _arguments(tmp_path, use_cpu=True).device.type == "cpu"
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    assert _arguments(tmp_path).device.type == "cpu"


@pytest.mark.fix("plugin-default-optimizer", fails_with=r"assert \(False or not True\)")
def test_the_default_optimizer_has_a_kernel(device: torch.device, tmp_path: Path) -> None:
    model = torch.nn.Linear(2, 2).to(device)
    trainer = transformers.Trainer(model, _arguments(tmp_path))
    trainer.create_optimizer()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adamw_", "PrivateUse1")
    assert has_kernel or not trainer.optimizer.defaults["fused"]
    before = model.weight.tolist()
    model(torch.ones(1, 2, device=device)).sum().backward()
    trainer.optimizer.step()
    assert model.weight.tolist() != before


@pytest.mark.fix("plugin-listed-device", fails_with=r"<= frozenset\({'cpu'}\)")
def test_the_device_is_listed(device: torch.device) -> None:
    assert {"cpu", device.type} <= transformers.utils.get_available_devices()


@pytest.mark.fix("plugin-pipeline-device", fails_with="assert 'cpu' ==")
@pytest.mark.parametrize("asked", [None, 0, -1, "cpu"])
def test_a_pipeline_chooses_the_device_unless_told_otherwise(
    device: torch.device, llama: Any, asked: int | str | None
) -> None:
    expected = llama(_TOKENS).logits
    pipeline = _Logits(llama, device=asked)
    assert pipeline.device.type == llama.device.type == (device.type if asked in (None, 0) else "cpu")
    torch.testing.assert_close(pipeline("tokens"), expected)


@pytest.mark.fix("plugin-device-map", fails_with="KeyError: 0")
def test_an_automatic_map_uses_the_device(device: torch.device, llama: Any, tmp_path: Path) -> None:
    assert get_max_memory()[device.index] > 0
    llama.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    assert {weight.device for weight in model.parameters()} == {device}
    torch.testing.assert_close(_Logits(model)("tokens"), llama(_TOKENS).logits)


@pytest.mark.fix("plugin-device-map")
def test_a_model_larger_than_max_memory_is_split(device: torch.device, llama: Any, tmp_path: Path) -> None:
    llama.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="auto", max_memory={device.index: "22KiB", "cpu": "1GiB"}
    )
    assert set(model.hf_device_map.values()) == {device.index, "cpu"}
    torch.testing.assert_close(_Logits(model)("tokens"), llama(_TOKENS).logits)


class _Logits(transformers.Pipeline):  # type: ignore[misc]
    """The smallest pipeline: it needs no tokenizer."""

    _load_processor = _load_image_processor = _load_feature_extractor = _load_tokenizer = False

    def _sanitize_parameters(self) -> tuple[dict[str, Any], ...]:
        return {}, {}, {}

    def preprocess(self, _: str) -> dict[str, torch.Tensor]:
        return {"input_ids": _TOKENS}

    def _forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**inputs).logits

    def postprocess(self, logits: torch.Tensor) -> torch.Tensor:
        return logits


def _arguments(folder: Path, **options: Any) -> Any:
    return transformers.TrainingArguments(str(folder), report_to=[], **options)
