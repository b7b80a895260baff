"""bitsandbytes. No fix may import it: on ROCm, that starts the driver and spoils a later fork."""
