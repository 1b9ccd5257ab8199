"""What is on the disk: names, documents and the meaning of their bytes. Nothing here does any I/O."""
