"""The only code that touches a buffer's files. Each folder uses only those after it in this list:

repair, copies, durability, live.
"""
