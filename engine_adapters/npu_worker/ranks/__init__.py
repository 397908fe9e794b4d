"""One data-parallel rank of the worker, in this process or in its own."""
