"""One module per simulated device, each with an `install(settings)`."""
