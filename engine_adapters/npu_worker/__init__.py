"""Our own inference engine, for Ascend NPUs, GPUs and CPUs."""
