"""Files behind a URL, through fsspec: the same behaviour and the same errors on every file system."""
