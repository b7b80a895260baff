"""Quantized matrices that stay on the device as their file holds them.

`readers` finds them in a checkpoint, `formats` and `ggml` say what their bytes mean, `bands` computes with
them, `product` makes that an operator, and `layers` puts them into a model.
"""
