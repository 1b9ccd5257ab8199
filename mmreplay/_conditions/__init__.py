"""The conditions that a selection is made of: filters, users' functions and the sides of a split."""
