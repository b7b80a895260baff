"""Compares the device with the CPU on a real model. `results` and `display` import no torch."""
