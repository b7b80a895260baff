"""Find out what is wrong or slow: the doctor, the benchmark, the profiler and the verifier."""
