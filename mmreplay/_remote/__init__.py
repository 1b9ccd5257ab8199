"""Files behind a URL, through fsspec: the same behaviour and the same errors on every file system.

All that goes to a URL passes through a `Place`, which tries again and turns every library's
errors into ours. Only file systems that are known to be safe between threads get several, or come from
fsspec's cache of instances. For SFTP and FTP it calls the client that fsspec has connected, because fsspec
takes many of their failures for absence. zarr-python gets a store that knows its keys beforehand, so a chunk
that cannot be read never passes for fill values.
"""
