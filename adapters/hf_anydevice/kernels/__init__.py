"""Our Metal and Triton kernels for packed matrices, and the trial that admits one. It knows only torch."""
