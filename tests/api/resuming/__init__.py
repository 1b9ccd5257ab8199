"""Whole runs that are interrupted, and go on from their checkpoints."""
