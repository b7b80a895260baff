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
