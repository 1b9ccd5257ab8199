"""Making batches. A pick draws slots, a view turns them into a plan, and the executor carries that out.

| file | job |
| --- | --- |
| `steps` | The protocols through which this package sees a task. |
| `slots`, `task_group` | What a pick draws from, in one task and in many. |
| `picks/`, `views/` | The picks and the views. Each folder has a contract, and a file for each of them. |
| `plan` | The fields that a call chose, and the plan that says which of their rows to copy. |
| `held_values` | Keeping a step's mutable values the same while a view reads the step more than once. |
| `request` | The checked options of a call. |
| `batches`, `mixing`, `reading` | Running the pick and the view: for `sample`, for shares, for `read`. |
| `executor` | Copying the rows. |
| `prefetch`, `random_state` | Drawing batches ahead, and saving the random state meanwhile. |
| `own_writes`, `replay_ratio` | When what was drawn ahead is out of date, and when an iterator must wait. |
| `ambiguities` | Refusing the calls that would have to guess what the steps mean. |

A batch depends only on the stored steps and on the random state, and never on what earlier calls have cached.
"""
