"""Each fact about a device that the simulator and the fixes assume.

They come from the runtimes' source. A failure on hardware means that we are wrong: please report it.
What depends on the release of torch is expected as `anydevice_simulator.releases` has it.
"""
