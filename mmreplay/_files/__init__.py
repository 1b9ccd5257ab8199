"""Tools for local files that need the kernel but no open buffer. The engine and the formats share them."""
