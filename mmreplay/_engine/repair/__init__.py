"""Finding damage, and saving what is intact."""
