"""The groups of measurements behind scripts/bench.py. Each has a `run(directory, report)`."""
