"""What the errata's probes and the kernels' trials share.

`apart` runs one unnoticed, `machine` says what its verdict depends on, and `store` keeps that verdict.
"""
