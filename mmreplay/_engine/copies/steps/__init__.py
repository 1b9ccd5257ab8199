"""Copies of steps from one task to the end of another."""
