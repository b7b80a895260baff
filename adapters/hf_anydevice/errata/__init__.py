"""Faults of real kernels, treated as an operating system treats a processor's errata.

`table` lists them, `probing` finds out which ones a card has, `card` keeps that on disk, and `watch` leads
the calls that would meet one round it. This module imports none of them, since most programs on a machine
never use its GPU.
"""
