"""`torch.backends.mlu` and `torch.backends.cnnl`."""
