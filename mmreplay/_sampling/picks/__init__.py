"""Picks choose the steps that a batch is built round. Each pick is one file in this folder.

`pick.py` has the contract of all picks, and `independent.py` the base of those that draw each row by itself.
Only the bridges to other libraries ask which pick they hold, since those libraries have counterparts of some
picks. The architecture page shows how to add a pick.
"""
