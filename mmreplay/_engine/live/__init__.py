"""What a process holds open: the directory, its locks, and each task's cursor and columns."""
