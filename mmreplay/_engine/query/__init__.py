"""Questions about a task's stored steps. Nothing here changes a task."""
