"""Backups: objects named by their digest, and numbered manifests that say how they make up a buffer."""
