"""The attention fixes. A call has one way through them, which `_route` holds from end to end.

It is read into a `Call`; `choose` names the kernel, or none if the call stays upstream's; the kernel runs.
Flash attention takes no part in that: `_flash` hands transformers the functions of `hf_anydevice.attention`.
"""

# Each fix is one reason to take a call. For those that are on: the type of device that they serve.
reasons: dict[str, str] = {}
