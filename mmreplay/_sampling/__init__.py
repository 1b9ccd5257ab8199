"""Choosing steps and building batches from them."""
