"""Giving copied steps the episodes that they would have had under another meaning.

An episode that begins where one of the source's did keeps that one's identity, and its side of a split.
Each episode gets the labels that its first step had.
"""

import numpy as np

from mmreplay._engine.copies.steps.source import StepBlock, StepsToCopy
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._kernel import core
from mmreplay._schema.labels import NO_IDS, find
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Ids, Mask


class EpisodeRebuilder:
    """Revises the blocks of a log that nobody changes, in their order."""

    def __init__(self, log: TaskLog, chosen: StepsToCopy, roles: Roles) -> None:
        self._log, self._chosen, self._roles = log, chosen, roles
        cutting = roles.cutting_successions()
        self._successions = JumpDetector(roles) if cutting else None
        # A cut may have had another cause than a jump. It stays unless those jumps are allowed now.
        self._keeps_cuts = log.roles.cutting_successions().items() <= cutting.items()
        # For each stream that a later block continues: its last step's id, and its episode's identity.
        self._open_ids = self._open_identities = NO_IDS

    def revise(self, block: StepBlock) -> StepBlock:
        is_linked = self._chosen.ids.contains(block.predecessors)
        before, was_first = block.predecessors[is_linked], block.positions[is_linked] == 0
        begins = self._ends(before)
        if self._keeps_cuts:
            begins |= was_first & ~stored_ends(self._log, before)
        if self._successions is not None:
            begins |= self._successions.stored_jumps(self._log.take_as_stored, before, block.ids[is_linked])
        positions = block.positions.copy()
        positions[is_linked] = ~begins  # The append counts the positions of those that go on.
        identities = block.identities.copy()
        identities[:, 0] = self._identities(block, is_linked & (positions == 0), is_linked & (positions > 0))
        return block._replace(positions=positions, ends=self._ends(block.ids), identities=identities)

    def _ends(self, ids: Ids) -> Mask:
        log = self._log
        is_marked = stored_ends(log, ids) & ~log.roles.ended(log.take, ids)
        return is_marked | self._roles.ended(log.take, ids)

    def _identities(self, block: StepBlock, begins: Mask, goes_on: Mask) -> Ids:
        own = np.where(begins & (block.positions > 0), block.ids, block.identities[:, 0])
        waiting, is_waiting = find(self._open_ids, block.predecessors)
        own[is_waiting & goes_on] = self._open_identities[waiting[is_waiting & goes_on]]
        earlier, is_inside = find(block.ids, block.predecessors)
        own = own[core.chain_heads(np.where(is_inside & goes_on, earlier, -1))]

        still_open, is_open = np.ones(len(self._open_ids), bool), block.is_continued.copy()
        still_open[waiting[is_waiting]] = is_open[earlier[is_inside]] = False
        self._open_ids = np.concatenate([self._open_ids[still_open], block.ids[is_open]])
        self._open_identities = np.concatenate([self._open_identities[still_open], own[is_open]])
        return own
