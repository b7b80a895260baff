"""Quantized matrices that stay on the device as their file holds them.

`readers` finds them in a checkpoint, `formats` and `ggml` say what their bytes mean, `product` multiplies by
them, and `layers` puts them into a model.
"""
