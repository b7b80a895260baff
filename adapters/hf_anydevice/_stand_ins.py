"""Lets models that were pickled with release 0.2.0rc1 load: they name the substitute layers by this path."""

import importlib
import sys

for _name in ("_norms", "_rotary", "apex", "flash_attn", "mamba_ssm", "triton", "xformers"):
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"hf_anydevice.cuda_compat.packages.{_name}")
sys.modules[f"{__name__}._residual_norms"] = sys.modules[f"{__name__}._norms"]
