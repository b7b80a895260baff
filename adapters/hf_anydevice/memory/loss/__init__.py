"""The chunked loss, which `use_liger_kernel=True` gives where Triton cannot run on the device."""
