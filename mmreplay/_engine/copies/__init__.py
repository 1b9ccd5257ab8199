"""Snapshots and backups, and restoring from them."""
