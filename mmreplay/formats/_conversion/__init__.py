"""What all data sets share on their way into a task, and out of it."""
