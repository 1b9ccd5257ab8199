"""What a task stores, and what that means. Nothing here touches the disk.

- `fields.py` has `Field`, and `forms.py` has what can be done with a field's values in memory.
- `element_names.py` checks and compares the names of a vector's elements.
- `conversion.py` turns what users pass into exact arrays, or into encoded values.
- `roles.py` decides which field is the observation, the reward and so on. It goes by what the user said
  (`semantics.py`), and by the fields' names (`spellings.py`).
- `flags.py` and `jumps.py` say where episodes end, and `labels.py` has the labels of episodes.
"""
