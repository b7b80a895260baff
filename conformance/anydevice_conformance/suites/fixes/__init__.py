"""For each fix, a check that fails on the stock library and passes with the fix."""
