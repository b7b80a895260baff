"""Find out what is wrong or slow: the doctor, the benchmark and the profiler."""
