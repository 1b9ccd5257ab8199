"""One module for each format: `recognises` and `read` to import it, `write` to export it."""
