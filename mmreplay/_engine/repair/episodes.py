"""Giving copied steps the episodes that they would have had under other roles, `ends` or `jumps`.

An episode that begins where one of the source's did keeps that one's identity, and so its side of a split.
Each episode gets the labels that its first step had.
"""

import numpy as np

from mmreplay._engine.copies.steps.source import StepBlock, StepsToCopy
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._kernel import core
from mmreplay._schema.labels import NO_IDS
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.runs import find


class EpisodeRebuilder:
    """Rewrites the episodes in the blocks of a log that nobody changes. It must see the blocks in order."""

    def __init__(self, log: TaskLog, steps: StepsToCopy, new_roles: Roles) -> None:
        self._log = log
        self._steps = steps
        self._new_roles = new_roles
        cutting = new_roles.cutting_successions()
        self._jump_detector = JumpDetector(new_roles) if cutting else None
        # A cut in the source may have had another cause than a jump. So cuts stay, unless the new roles allow
        # a kind of jump at which the source was cut.
        self._keeps_cuts = log.roles.cutting_successions().items() <= cutting.items()
        # For each stream that a later block continues: its last step's id, and its episode's identity.
        self._open_ids = self._open_identities = NO_IDS

    def rewrite(self, block: StepBlock) -> StepBlock:
        """Return the block with the positions, ends and identities of the new episodes."""
        # A step is linked if its predecessor is copied too. All other steps keep their positions.
        is_linked = self._steps.ids.contains(block.predecessors)
        predecessors = block.predecessors[is_linked]
        begins = self._ends(predecessors)
        if self._keeps_cuts:
            begins |= (block.positions[is_linked] == 0) & ~stored_ends(self._log, predecessors)
        if self._jump_detector is not None:
            ids = block.ids[is_linked]
            begins |= self._jump_detector.stored_jumps(self._log.take_as_stored, predecessors, ids)
        positions = block.positions.copy()
        # Any position but 0 will do for a step that continues an episode, since the append counts those.
        positions[is_linked] = ~begins
        identities = block.identities.copy()
        identities[:, 0] = self._identities(block, is_linked & (positions == 0), is_linked & (positions > 0))
        return block._replace(positions=positions, ends=self._ends(block.ids), identities=identities)

    def _ends(self, ids: Ids) -> Mask:
        """Return whether each step ends its episode, by `end_episode` or by its flags under the new roles."""
        log = self._log
        is_marked = stored_ends(log, ids) & ~log.roles.ended(log.take, ids)
        return is_marked | self._new_roles.ended(log.take, ids)

    def _identities(self, block: StepBlock, begins: Mask, continues: Mask) -> Ids:
        """Return the identity of each step's new episode, and remember those that a later block continues.

        `begins` and `continues` say which linked steps begin an episode, and which continue one.
        """
        # An episode that begins inside an old one is identified by its first step's id.
        identities = np.where(begins & (block.positions > 0), block.ids, block.identities[:, 0])
        open_rows, follows_open = find(self._open_ids, block.predecessors)
        identities[follows_open & continues] = self._open_identities[open_rows[follows_open & continues]]
        previous_rows, follows_row = find(block.ids, block.predecessors)
        identities = identities[core.chain_heads(np.where(follows_row & continues, previous_rows, -1))]

        stays_open = np.ones(len(self._open_ids), bool)
        stays_open[open_rows[follows_open]] = False
        is_open = block.is_continued.copy()
        is_open[previous_rows[follows_row]] = False
        self._open_ids = np.concatenate([self._open_ids[stays_open], block.ids[is_open]])
        self._open_identities = np.concatenate([self._open_identities[stays_open], identities[is_open]])
        return identities
