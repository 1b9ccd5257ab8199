"""Reading and writing other people's files.

How each format is read, by its name for `format=`:

- `flat` (D4RL, d3rlpy, anyone: arrays in HDF5, npz, a folder of `.npy`, Zarr, a table, `torch.save`, or a
  pickled dict or object): Names in any usual spelling and case. `done` means terminated, less any `timeouts`.
  `episode_terminals`, marks of starts, episode numbers and lists of ends or lengths end episodes. A `ptr` or
  `size` orders a ring. Without flags, `last_obs` with a row for each episode ends episodes of one length.
- `ogbench` (OGBench: an npz with D4RL's names and no rewards): A row that `terminals` marks is the last
  observation, not a step. If its episodes differ in length, `format=` must say so.
- `minari` (Minari, in HDF5, Arrow or Parquet): `Text` spaces give text. `infos` gives `infos` and
  `next_infos`.
- `robomimic` (robomimic, LIBERO, Isaac Lab): Each group is one episode, truncated unless it has a flag.
  `dones` means success, and is kept as a field.
- `diffusion-policy` (Diffusion Policy, UMI: a Zarr folder or zip): Each episode is truncated.
- `drq` (DrQ-v2, ExORL, DreamerV2): The dummy first action and reward are dropped. `is_terminal`, or a zero
  `discount`, terminates.
- `dreamerv3` (DreamerV3): Files are chained by their names. `stepid` and `dyn` are kept outside `obs`.
- `sb3` (Stable-Baselines3's `save_replay_buffer`): A stream for each environment, oldest first. With
  `optimize_memory_usage` there is no `next_obs`.
- `tianshou` (Tianshou's buffers, pickled or from `save_hdf5`): A stream for each sub-buffer.
- `lists` (Decision Transformer, home-made: pickled lists or deques of episodes or of steps): A tuple's order
  is found from its shapes and from what follows what. A `position` beside the list orders a ring. Without
  flags, `None` for the next state terminates.
- `torchrl` (TorchRL's `dumps`, with the flat, nested and H5 checkpointers too): A stream for each environment
  or trajectory.
- `imitation` (imitation's npz): Its newer folders are tables with an episode a row.
- `d3rlpy2` (d3rlpy 2): A tuple of observations becomes `obs["0"]` and so on.
- `rlds` (RLDS, Open X-Embodiment: TFRecord files and `features.json`): The split `train`, without TensorFlow.
  If any episode has an action or reward in its last row, every row is a step. If none has, the last
  rows give `next_obs`. What describes an episode becomes labels. Pass `--codec keep` to store the images as
  they are.
- `dopamine` (Dopamine, the DQN Replay data set): Single frames, without the zeros before each episode. Rows
  that two checkpoints share are taken once.
- `lerobot` (LeRobot v2 and v3): Each episode is truncated.

An import checks its reading against the data. This is what it does in each case:

- If `next_obs` is the `obs` N rows on, or a column of environment or episode numbers alternates, each
  environment gets a stream.
- If `next_obs` is found in exactly one other place, the rows are put in order. That covers a ring, batches of
  several environments, and shuffled rows. It needs observations that hardly ever recur.
- If `next_obs` is found nowhere now and then, a reset went unmarked, and the step is marked as truncated. A
  ring that has no position and wraps between two episodes looks the same.
- If it is found nowhere for over 40% of the steps, every step is stored, and the task is cut at each jump. If
  most steps jump, views and exports raise an `AmbiguityError`. Say what the rows are with `--shuffled`,
  `--envs` or `--map`. If the flag is set on most rows too, the source is refused until `--map` says whether
  that flag is inverted.
- If `next_obs` is N rows on, and an episode's last rows share theirs, the rows may be N-step transitions. The
  source is refused until `--envs` decides.
- If episodes go on exactly where `done` is set, the flag is inverted. If they stop one row before it, the
  flag is moved.
- If there is no `next_obs`, and the observation leaps one row before or after most flags, the flags are moved
  there and counted. A terminal that comes early stays, and the row after it is marked as truncated.
- If `terminals` is set in runs while the episode goes on, and other marks have the ends, as in AntMaze, it is
  kept as the field `at_goal`.
- If an episode's last row repeats with no reward of its own, up to one length or in most episodes, the
  repeats are dropped as padding. They stay if the observation never changes.
- If the arrays have two leading axes, then `next_obs`, one more observation, or a flag at each row's end
  tells which axis is which. Without such a sign, the source is refused until `--second-axis` decides.
- If nine episodes in ten have one step, or four in ten where there is no `next_obs`, the source is refused.
  Pass `--map`, `--second-axis` or `--envs 1`.
- If there is no `next_obs`, and each `obs` is far more like that N rows on than like the next, the source is
  refused until `--envs` decides.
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
