"""The scenario of `failures`, in which every file operation fails from the chosen one on."""

from functools import partial

from campaigns import system
from campaigns.editing import failures

run = partial(failures.run, action=system.FAIL_FROM_THEN_ON)
