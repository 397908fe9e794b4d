"""The engine's decisions, with no sockets, no clock and no tensors: blocks, batches and what a step costs."""
