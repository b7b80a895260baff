"""What `use_liger_kernel=True` gives where Triton cannot serve the device."""
