"""What local and sharded tasks and buffers have in common: their contracts, and the calls that follow."""
