"""Access to files behind a URL, through fsspec, with the same behaviour and errors on every file system.

Every request goes through `RemoteFiles`, which retries failures and turns each library's errors into ours.
It makes its requests on a `Connection`, which wraps one instance of an fsspec file system.

- Only the file systems that are known to be thread-safe are used from several threads at once, and only
  those may come from fsspec's cache of instances.
- For SFTP and FTP, the connection calls the client that fsspec has connected, because fsspec reports many
  of their failures as a missing file.
"""
