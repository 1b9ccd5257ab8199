"""The only code that touches a buffer's files. docs/format.md specifies them."""
