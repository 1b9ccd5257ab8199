"""Making batches. A pick draws slots, a view turns them into a plan, and the executor carries that out.

| file | job |
| --- | --- |
| `steps` | It has all that this package knows of a task. |
| `slots`, `task_group` | They say what a pick draws from, in one task and in many. |
| `picks/`, `views/` | Each has a contract, and a file for each pick or view. |
| `plan`, `held_values` | They have the fields that a call chose, and the plan that copies them. |
| `request`, `batches`, `mixing`, `reading` | They check a call's options, and run the pick and the view. |
| `executor` | It copies the rows. |
| `prefetch`, `random_state` | They draw batches ahead, and save where that stands. |
| `ambiguities` | It refuses the calls that would have to guess what the steps mean. |

A batch depends only on the stored steps and on the random state, and never on what earlier calls have cached.
"""
