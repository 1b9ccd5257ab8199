"""Copies of whole buffers: snapshots and backups, and restoring from them."""
