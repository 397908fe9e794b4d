"""Back ends. The torch one is imported only when it is chosen, so that the timed one needs no torch."""
