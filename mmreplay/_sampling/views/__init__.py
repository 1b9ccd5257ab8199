"""The views, with a file for each."""
