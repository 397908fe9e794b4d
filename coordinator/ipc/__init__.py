"""The messages between our own processes, and the channel that carries them."""
