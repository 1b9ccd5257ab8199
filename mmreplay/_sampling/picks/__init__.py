"""Picks choose the steps that a batch is built round. Each pick is one file in this folder.

`pick.py` has the contract of all picks, and `independent.py` the base of those that draw each row by itself.
Only bridges, whose libraries have counterparts of some picks, ask which pick they hold. The architecture page
shows how to add one.
"""
