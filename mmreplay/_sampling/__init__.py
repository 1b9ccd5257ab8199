"""Making batches: a pick proposes slots, a view turns them into a plan, and the executor carries that out.

All that they know of storage is in `steps.py`.

A step's successor is the row that links back to it. The kernel guesses it from the stream's last stride, and
reads the forward word only if that fails; far steps of an episode are reached by leaps that the index
confirms. A pick proposes steps, and the view's rule rejects those that start no window. Where few do,
proposals come from a list of *witnesses*, the last steps that windows need. That list depends only on the
stored steps, so a batch depends only on them and on the random state, never on earlier calls.
"""
