"""What the conductor costs at 1,024 ranks and 10 million blocks. Run it as `python -m bench.scale`."""
