"""Flash attention, long masks and remote code. test_devices.py runs this on a simulated device."""

import json
import sys

import pytest
import torch
import transformers
from on_device_packing import HAS_INTERFACE, alone, assert_close, positions, run, tokens
from small_models import build

import hf_anydevice

REMOTE_CODE = """
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

flash_attn_func = None
{imports}


class Config(PretrainedConfig):
    model_type = "remote"


class Model(PreTrainedModel):
    config_class = Config
    _supports_flash_attn = _supports_flash_attn_2 = True

    def kernel(self):
        return flash_attn_func

    def forward(self, input_ids):
        return (input_ids[0, 0].to(torch.float64) + 1e-10 - 1).float()
"""
HUB_KERNEL = """
def flash_attn_func(*arguments, **options):
    raise LookupError("the Hub's kernel ran")

flash_attn_varlen_func = flash_attn_with_kvcache = flash_attn_func
"""
HUB_KERNEL_METADATA = {
    "name": "flash-attn4",
    "id": "_flash_attn4_test",
    "version": 2,
    "license": "Apache-2.0",
    "python-depends": [],
    "backend": {"type": "cpu"},
}


@pytest.mark.parametrize("implementation", ["flash_attention_2", "anydevice"])
@pytest.mark.parametrize("model_type", ["qwen2", "gemma2"])
def test_generation_from_left_padded_prompts(model_type, implementation, device):
    hf_anydevice.register_attention()
    ids, mask = tokens(2, 3), torch.tensor([[1, 1, 1], [0, 0, 1]])
    options = {
        "max_new_tokens": 5 if HAS_INTERFACE else 1,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    logits = [
        torch.stack(
            model.generate(
                ids.to(model.device), attention_mask=mask.to(model.device), do_sample=False, **options
            ).logits
        )
        for model in (
            build("causal", model_type, implementation).to(device),
            build("causal", model_type, "eager"),
        )
    ]
    assert_close(*logits)


def test_anydevice_keeps_samples_apart_on_the_cpu():
    hf_anydevice.register_attention()
    model, ids = build("causal", "llama", "anydevice"), tokens(1, 9)
    assert_close(run(model, ids, position_ids=positions(4, 5)).logits, alone(model, ids, (4, 5)))


def test_anydevice_refuses_a_model_with_attention_of_its_own():
    hf_anydevice.register_attention()
    with pytest.raises(ValueError, match=r"attention of its own|does not support"):
        build("causal", "bloom", "anydevice")


def test_no_library_is_told_that_flash_attn_is_there(device):
    run(build("causal", "llama", "flash_attention_2").to(device), tokens(1, 4))
    assert not transformers.utils.is_flash_attn_2_available()
    assert "flash_attn" not in sys.modules


def test_a_hub_kernel_is_tried_first_and_its_error_is_told(device, caplog):
    kernels = getattr(transformers.modeling_flash_attention_utils, "FLASH_ATTN_KERNEL_DEVICES", {})
    if device.type != "mps" or ("mps",) not in kernels.values():
        pytest.skip("is about the Hub's kernel for Metal")
    model = build("causal", "gpt_oss", "flash_attention_2", depth=1)
    assert model.config._attn_implementation == "flash_attention_2"
    assert any("metal-flash-sdpa did not load (" in message for message in caplog.messages)


FLASH_NAMES = [
    "flash_attention_3",
    "flash_attention_4",
    "paged|flash_attention_2",
    "paged|flash_attention_3",
    "kernels-community/flash-attn",
    "kernels-community/flash-attn2@v1.0.0",
    "kernels-community/vllm-flash-attn3:flash_attn_varlen_func",
    "paged|kernels-community/metal-flash-sdpa@main:flash_attn_varlen_func",
    "someone/flash-attention-3",
]


@pytest.mark.parametrize("name", FLASH_NAMES)
def test_each_name_of_flash_attention_and_each_way_to_give_it(name, device, tmp_path):
    reference, ids = build("causal", "llama", "eager", depth=1), tokens(1, 6)
    reference.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(tmp_path, attn_implementation=name), build("causal", "llama", name, depth=1)]
    if transformers.__version__ >= "5":  # earlier releases take no name from the file
        settings = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(settings | {"attn_implementation": name}))
        models.append(load(tmp_path))
    if HAS_INTERFACE:
        models.append(load(tmp_path, attn_implementation="eager"))
        models[-1].set_attn_implementation(name)
    for model in models:
        assert model.config._attn_implementation.endswith("flash_attention_2")
        assert_close(run(model.to(device), ids).logits, run(reference, ids).logits)


@pytest.mark.parametrize("name", ["flash_attention_9", "kernels-community/flash-mla", "flash/attention"])
def test_a_name_of_something_else_is_still_refused(name):
    with pytest.raises((ValueError, ImportError)):
        build("causal", "llama", name, depth=1)


@pytest.mark.skipif(not HAS_INTERFACE, reason="this release has no gpt-oss")
@pytest.mark.parametrize("name", ["flash_attention_3", "kernels-community/vllm-flash-attn3"])
def test_a_model_with_sinks_takes_the_other_names(name, device):
    model, ids = build("causal", "gpt_oss", name, depth=1), tokens(1, 6)
    expected = run(build("causal", "gpt_oss", "eager", depth=1), ids).logits
    assert_close(run(model.to(device), ids).logits, expected)


@pytest.mark.skipif(not HAS_INTERFACE, reason="configs do not list their parts")
def test_every_part_of_a_model_learns_the_name_that_is_served():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 8, **sizes},
        vision_config={"model_type": "clip_vision_model", **sizes},
    )
    model = transformers.LlavaModel._from_config(config, attn_implementation="kernels-community/flash-attn3")
    parts = model.config, model.config.text_config, model.config.vision_config
    assert {part._attn_implementation for part in parts} == {"flash_attention_2"}


@pytest.mark.skipif(transformers.__version__ < "5", reason="this release loads kernels in another way")
def test_a_hub_kernel_that_loads_wins(device, tmp_path, monkeypatch):
    pytest.importorskip("kernels")
    build_folder = tmp_path / "build" / "torch-universal"
    build_folder.mkdir(parents=True)
    (build_folder / "__init__.py").write_text(HUB_KERNEL)
    (build_folder / "metadata.json").write_text(json.dumps(HUB_KERNEL_METADATA))
    monkeypatch.setenv("LOCAL_KERNELS", f"kernels-community/flash-attn4={tmp_path}")
    model = build("causal", "llama", "kernels-community/flash-attn4", depth=1)
    with pytest.raises(LookupError, match="the Hub's kernel ran"):
        run(model.to(device), tokens(1, 6))


def test_float64_stays_on_the_cpu_in_a_forward_that_packing_wraps_too(device, tmp_path):
    model = remote_model(tmp_path, "import torch").to(device)
    assert model(torch.ones(1, 2, dtype=torch.long, device=device)).item() == pytest.approx(1e-10)


def test_a_model_that_only_names_float64_compiles_whole(device, tmp_path):
    model, ids = remote_model(tmp_path, "import torch"), torch.ones(1, 2, dtype=torch.long)
    assert torch.compile(model, fullgraph=True, backend="eager")(ids) == model(ids)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchs_own_attention_module_still_scripts():
    states = torch.randn(3, 1, 8)
    module = torch.nn.MultiheadAttention(8, 2)
    with pytest.warns(Warning, match="deprecated"):
        scripted = torch.jit.script(module)
    assert_close(*(each(states, states, states, need_weights=False)[0] for each in (scripted, module)))


def remote_model(folder, imports, **options):
    (folder / "modeling.py").write_text(REMOTE_CODE.format(imports=imports))
    classes = {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "remote", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return transformers.AutoModel.from_config(config, trust_remote_code=True, **options)


@pytest.mark.parametrize(
    "imports",
    [
        "try:\n    from flash_attn import flash_attn_func\nexcept ImportError:\n    pass",
        "if is_flash_attn_2_available():\n    from flash_attn import flash_attn_func",
    ],
    ids=["try", "if"],
)
def test_remote_code_with_a_fallback_keeps_it_until_flash_is_asked_for(imports, tmp_path):
    assert remote_model(tmp_path, imports).kernel() is None
    model = remote_model(tmp_path, imports, attn_implementation="flash_attention_2")
    assert model.kernel() is hf_anydevice.attention.flash_attn_func


def test_remote_code_that_imports_it_in_a_second_file(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import flash_attn.flash_attn_interface as fa\nfunc = fa.flash_attn_func\n"
    )
    model = remote_model(tmp_path, "from .kernels import func as flash_attn_func")
    assert model.kernel() is hf_anydevice.attention.flash_attn_func
    with pytest.raises(ImportError):
        import flash_attn  # noqa: F401
