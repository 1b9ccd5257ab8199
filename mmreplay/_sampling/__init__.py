"""Making batches: a pick proposes slots, a view turns them into a plan, and the executor carries that out.

All that they know of storage is in `steps.py`.
"""
