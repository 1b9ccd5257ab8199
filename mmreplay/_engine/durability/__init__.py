"""All that changes metadata: commits, recovery, changes of tasks, and the thread that makes them."""
