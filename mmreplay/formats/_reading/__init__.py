"""What the readers of all formats share. `formats/_importing` describes the whole way of an import."""
