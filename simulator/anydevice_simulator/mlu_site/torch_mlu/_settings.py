"""The options that the simulator was started with."""

import anydevice_simulator

if anydevice_simulator.active is None:
    raise ImportError("This torch_mlu is a stub, which works only under HF_ANYDEVICE_SIMULATE=mlu.")
settings = anydevice_simulator.active
