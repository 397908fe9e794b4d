"""Which rank holds which blocks: the prefix tree and what keeps it true. No I/O."""
