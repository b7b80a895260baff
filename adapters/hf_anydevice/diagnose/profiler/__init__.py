"""Says why a script is slow on its device. `hf-anydevice run --profile` starts it."""
