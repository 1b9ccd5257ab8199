"""The compression that a field may have. `table.py` lists the codecs, and each has a file."""
