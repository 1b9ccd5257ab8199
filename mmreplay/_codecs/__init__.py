"""The compression that a field may have. `table.py` lists the codecs, and each has a file.

Codecs are called through their libraries' Python interfaces, never by C symbol, since another library in the
process may export the same symbols. python-zstandard decodes a whole batch in one call without the GIL
(builds against the system's zstd lack that call, and go row by row). Blosc is numcodecs', and gzip the
standard library's.

JPEG is simplejpeg's, because it reads a header alone and reports libjpeg-turbo's warnings. imagecodecs does
neither, and so would decode a cut-off file as grey; it serves for PNG.
"""
