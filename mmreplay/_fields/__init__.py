"""The kinds of field: how each is laid out, encoded and read. `kinds.py` lists them."""
