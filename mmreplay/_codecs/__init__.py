"""The codecs that can compress a field's values.

`compressors.py` has those that work on any bytes, and `image.py` has JPEG and PNG. To add one, write a
subclass of `Compressor` or of `ImageCodec`, and list it in `registry.py`.

Codecs are called through their libraries' Python interfaces, never by C symbol, since another library in the
process may export the same symbols.
"""
