"""Putting mmreplay's buffers into other libraries' tests, for `swap_tests.py`."""
