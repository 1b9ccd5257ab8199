"""The picks, with a file for each."""
