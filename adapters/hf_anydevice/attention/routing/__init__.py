"""Decides whether torch's kernel or ours runs a call of SDPA or eager attention.

`call` reads the arguments, `route.choose` decides, and `kernels` runs the calls that we take. Flash attention
does not come this way, because transformers is handed the functions of `hf_anydevice.attention` directly.
"""

# Each fix adds one condition under which we take a call. This maps those that are on to their type of device.
reasons: dict[str, str] = {}
