"""The toolkit for taking over a torch operator: match a call, cut it into slices, or run it on the CPU."""
