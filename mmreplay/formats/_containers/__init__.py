"""The types of file that data sets come in, such as HDF5, npz, pickle, Parquet and Zarr.

`ImportSource` in `source.py` tells a file's type and opens it as a *tree*: nested mappings whose leaves are
columns. A *column* is an array that is read a few rows at a time; see `columns.py`. The modules here do not
know what the arrays mean. That is the job of the formats in `formats/_datasets`.

Files are not trusted, so nothing that a file names is run. Throughout, an argument called `where` is the
file's name as messages show it.
"""
