"""The kinds of file that data sets come in. Each is opened as a tree: nested mappings of columns."""
