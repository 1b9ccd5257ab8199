"""One HTML page that shows what a buffer holds."""
