"""What a task stores and what that means: fields, roles, flags and labels, and converting values."""
