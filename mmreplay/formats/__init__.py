"""Importing and exporting the data sets of other libraries, and writing a report about a buffer.

This text says how `import_data` reads each format. The formats are listed by their names for its argument
`format`. The *flags* are `terminals` and `truncations`. A *ring* is an array in which the newest steps have
overwritten the oldest, so that the oldest row need not be the first.

- `flat` and `lists` are for D4RL, Decision Transformer, ALOHA and whatever you have saved with your own code.
  The arguments of `import_data` describe their layout.
- `ogbench` is for OGBench's npz files, which have D4RL's names and no rewards. A row in which `terminals` is
  set holds the episode's last observation, and is not a step. If the episodes differ in length, you must name
  this format yourself.
- `minari` is for Minari's data sets, in HDF5, Arrow or Parquet. A `Text` space becomes a text field. Minari's
  `infos` become the fields `infos` and `next_infos`.
- `robomimic` is for robomimic, LIBERO, Isaac Lab and ManiSkill. Each group is one episode, which is truncated
  unless its last step has a flag. robomimic's `dones` means success, so it is kept as an ordinary field.
- `diffusion-policy` is for the Zarr folders and zip files of Diffusion Policy and UMI. Each episode is
  truncated.
- `drq` is for DrQ-v2, ExORL and DreamerV2. Each file's first action and reward are dummies, and are dropped.
  `is_terminal`, or a `discount` of zero, makes a step terminal.
- `dreamerv3` is for DreamerV3. Each file's name says which file continues it, and the files are joined in
  that order. `stepid` and `dyn` are kept as fields outside `obs`.
- `sb3` is for the files from Stable-Baselines3's `save_replay_buffer`. Each environment gets a stream, with
  its oldest step first. A buffer that used `optimize_memory_usage` has no `next_obs`.
- `tianshou` is for Tianshou's buffers, pickled or from `save_hdf5`. Each sub-buffer gets a stream.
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
- `lerobot` is for LeRobot v2 and v3. Each episode is truncated. Vectors get their elements' names.
"""

from mmreplay.formats._array_files import checked_rows, load_arrays, save_arrays
from mmreplay.formats._exporting import Exported, export_data
from mmreplay.formats._importing.api import import_data
from mmreplay.formats._importing.job import Imported
from mmreplay.formats._loading import load
from mmreplay.formats._report.page import write_report

__all__ = [
    "Exported",
    "Imported",
    "checked_rows",
    "export_data",
    "import_data",
    "load",
    "load_arrays",
    "save_arrays",
    "write_report",
]
