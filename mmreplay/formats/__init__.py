"""Importing and exporting the data sets of other libraries, and writing a report about a buffer.

This text says how `import_data` reads each format. The formats are listed by their names for its argument
`format`. The *flags* are `terminals` and `truncations`. A *ring* is an array in which the newest steps have
overwritten the oldest, so that the oldest row need not be the first.

- `flat` is for arrays with a row for each step, such as those of D4RL and d3rlpy, or your own. They may be in
  HDF5, npz, a folder of `.npy` files, Zarr, a table, a file from `torch.save`, or a pickled dict or object.
  Their names may have any usual spelling and case. `done` means terminated, except where `timeouts` is set.
  An episode also ends where one of these says so: `episode_terminals`, an array that marks first steps, a
  column of episode numbers, or a list of the episodes' ends or lengths. A `ptr` or `size` beside the arrays
  puts a ring in order. If there are no flags, but `last_obs` has a row for each episode, the steps are
  divided into episodes of one length.
- `ogbench` is for OGBench's npz files, which have D4RL's names and no rewards. A row in which `terminals` is
  set holds the episode's last observation, and is not a step. If the episodes differ in length, you must name
  this format yourself.
- `minari` is for Minari's data sets, in HDF5, Arrow or Parquet. A `Text` space becomes a text field. Minari's
  `infos` become the fields `infos` and `next_infos`.
- `robomimic` is for robomimic, LIBERO and Isaac Lab. Each group is one episode, which is truncated unless a
  flag ends it. `dones` means success there, so it is kept as an ordinary field.
- `diffusion-policy` is for the Zarr folders and zip files of Diffusion Policy and UMI. Each episode is
  truncated.
- `drq` is for DrQ-v2, ExORL and DreamerV2. Each file's first action and reward are dummies, and are dropped.
  `is_terminal`, or a `discount` of zero, makes a step terminal.
- `dreamerv3` is for DreamerV3. Each file's name says which file continues it, and the files are joined in
  that order. `stepid` and `dyn` are kept as fields outside `obs`.
- `sb3` is for the files from Stable-Baselines3's `save_replay_buffer`. Each environment gets a stream, with
  its oldest step first. A buffer that used `optimize_memory_usage` has no `next_obs`.
- `tianshou` is for Tianshou's buffers, pickled or from `save_hdf5`. Each sub-buffer gets a stream.
- `lists` is for pickled lists or deques of episodes or of steps, such as Decision Transformer's or your own.
  If a step is a tuple, the import works out which value is which from their shapes, and from which value
  returns as the following step's `obs`. A `position` beside the list puts a ring in order. If there are no
  flags, a step whose next state is `None` is terminal.
- `torchrl` is for what TorchRL's `dumps` writes, also with the flat, nested and H5 checkpointers. Each
  environment or trajectory gets a stream.
- `imitation` is for the npz files of the library imitation. Its newer folders are read as tables in which
  each row is an episode.
- `d3rlpy2` is for d3rlpy 2. An observation that is a tuple becomes `obs["0"]`, `obs["1"]` and so on.
- `rlds` is for RLDS and Open X-Embodiment, which have TFRecord files and a `features.json`. TensorFlow is not
  needed. By default the split `train` is read. If any episode has an action or a reward in its last row,
  every row is a step. Otherwise the last rows only give `next_obs`. The features that describe a whole
  episode become labels. Pass `codec="keep"` to store the image files as they are.
- `dopamine` is for Dopamine and the DQN Replay data set. Each `obs` is a single frame. The rows of zeros
  before each episode are dropped, and a row that is in two checkpoints is stored once.
- `lerobot` is for LeRobot v2 and v3. Each episode is truncated.

An import also checks the order of the rows, and their flags, against the observations. This is what it does
in each case. `shuffled`, `envs`, `map` and `second_axis` are arguments of `import_data`.

- If each `next_obs` is the `obs` N rows later, or a column of environment or episode numbers alternates,
  several environments take turns in the rows. Each of them gets a stream.
- If a `next_obs` is the `obs` of exactly one row that does not follow it, the rows are put in order. That
  repairs a ring, batches from several environments, and shuffled rows. It works only if observations hardly
  ever recur.
- If now and then a `next_obs` is no row's `obs`, the environment was reset there without a flag, and the step
  is marked as truncated. The same happens in a ring that states no position and wraps between two episodes.
- If that is so for over 40% of the steps, every step is stored, and the episodes are cut at each such jump.
  If most steps jump, views and exports then raise an `AmbiguityError`. Say what the rows are with `shuffled`,
  `envs` or `map`. If `terminals` or `done` is also set on most rows, the source is refused until `map` says
  whether that array is inverted.
- If each `next_obs` is the `obs` N rows later, and an episode's last rows all have the same `next_obs`, the
  rows may be N-step transitions. The source is refused until you pass `envs`.
- If episodes go on exactly where `done` is set, it is read as `1 - done`. If episodes stop one row before it
  is set, it is moved back by one row.
- If there is no `next_obs`, and the observation changes abruptly one row before or after most flags, the
  flags are moved to those rows, and a note counts them. A terminal flag that comes one row early stays where
  it is, and the row after it is marked as truncated.
- If `terminals` is set in consecutive rows while the episode goes on, and other arrays say where episodes
  end, it is kept as the field `at_goal`. AntMaze is like that.
- If an episode's last row is repeated with no reward of its own, the repeats are dropped as padding, provided
  that they fill all episodes up to one length or occur in most episodes. They are kept if the observation
  never changes.
- If the arrays have two leading axes, one of three signs must show which axis is time: `next_obs` returns as
  the following `obs` along it, `obs` is one longer along it, or a flag is set at the end of each row. Without
  such a sign, the source is refused until you pass `second_axis`.
- If nine episodes in ten would have a single step, or four in ten where there is no `next_obs`, the source is
  refused. Pass `map`, `second_axis` or `envs=1`.
- If there is no `next_obs`, and each `obs` is far more like the one N rows later than like the following one,
  the source is refused until you pass `envs`.
"""

from mmreplay.formats._array_files import checked_rows, load_arrays, save_arrays
from mmreplay.formats._exporting import Exported, export_data
from mmreplay.formats._importing.api import Imported, import_data
from mmreplay.formats._report.page import write_report

__all__ = [
    "Exported",
    "Imported",
    "checked_rows",
    "export_data",
    "import_data",
    "load_arrays",
    "save_arrays",
    "write_report",
]
