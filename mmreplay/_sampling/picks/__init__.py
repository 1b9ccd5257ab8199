"""Picks choose the steps that a batch is built round. Each pick is one file in this folder.

`pick.py` has the contract of all picks, and `independent.py` the base of those that draw each row by itself.
No other code asks which pick it holds. The architecture page shows how to add one.
"""
