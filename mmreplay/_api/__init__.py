"""What users hold: buffers, tasks, writers, selections, mixes and consumers."""
