"""The libraries that this package knows by name. It is read as Python starts, so it imports nothing."""

# Each of these has a folder in `fixes/`. A library comes after those that it builds on.
MENDED = (
    "torch",
    "accelerate",
    "transformers",
    "bitsandbytes",
    "peft",
    "trl",
    "sentence_transformers",
    "diffusers",
)

# These serve many devices by themselves. Code in any other package counts as the user's, and may be
# written for CUDA alone.
DEVICE_AWARE = frozenset(
    (
        *MENDED,
        *("functorch", "torchao", "torchaudio", "torchcodec", "torchvision"),
        *("datasets", "huggingface_hub", "kernels", "safetensors"),
        *("deepspeed", "triton", "hf_anydevice"),
    )
)
