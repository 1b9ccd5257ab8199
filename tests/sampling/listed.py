"""`Steps` on a list in memory: whole episodes, one after the other."""

import numpy as np

import mmreplay as mr
from mmreplay._sampling.steps import Steps
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.trees import set_leaf


class Listed(Steps):
    """Each step is a dict by path, and the last is a terminal one."""

    name, id, buffer_uid = "list", 0, ""

    def __init__(self, steps):
        self.steps, self.cache = steps, {}
        self.fields = {path: mr.Field(value.shape, value.dtype) for path, value in steps[0].items()}
        ends = [id + 1 for id, step in enumerate(steps) if step["terminals",]]
        self.episodes = [range(a, b) for a, b in zip([0, *ends], ends, strict=False) for _ in range(a, b)]

    def bounds(self):
        return 0, len(self.steps)

    roles = property(lambda self: Roles(self.fields, TaskSemantics()))
    links = priorities = property(lambda self: self)

    def positions(self, ids):
        return np.vectorize(lambda id: -1 if id < 0 else id - self.episodes[id].start, otypes=[int])(ids)

    def seek(self, ids, positions):
        found = [self.episodes[id][: max(at, 0) + 1][-1] for id, at in zip(ids, positions, strict=True)]
        return np.array(found, int), self.positions(found)

    def after(self, ids, length, cross):
        ends = np.array([len(self.steps) if cross else self.episodes[id].stop for id in ids], int)
        windows = ids[:, None] + np.arange(length)
        return np.where(windows < ends[:, None], windows, -1), np.minimum(ends - ids, length)

    def before(self, ids, length):
        back = np.arange(length, 0, -1)
        return np.where(back <= self.positions(ids)[:, None], ids[:, None] - back, -1)

    def total(self):
        return self.masses(np.arange(len(self.steps))).sum()

    def masses(self, ids):
        return ids % 3 * 1.0

    def draw(self, random, count):
        totals = self.masses(np.arange(len(self.steps))).cumsum()
        ids = totals.searchsorted(random.fractions(count) * totals[-1], "right")
        return ids, self.masses(ids), totals[-1]

    def read(self, path, start, stop, out):
        out[...] = [step[path] for step in self.steps[start:stop]]

    def gatherer(self, paths):
        return Gatherer(self, paths)

    def allows(self, rule, slot):
        id, overhang = divmod(slot, rule.before + 1)
        position = id - self.episodes[id].start
        following = (len(self.steps) if rule.cross else self.episodes[id].stop) - id
        if position and (overhang or rule.episode == "complete"):
            return False
        return (position - overhang) % rule.stride == 0 and overhang + following + rule.after >= rule.length

    def which_valid(self, rule, slots, first, last):
        valid = [first <= slot < last and (not rule or self.allows(rule, slot)) for slot in slots.flat]
        return None if all(valid) else np.reshape(valid, slots.shape)

    def draw_valid(self, rule, random, first, last, count, patience, rarest):
        slots = random.integers(first, last, count)
        return slots[[self.allows(rule, slot) for slot in slots]]

    def window_ends(self, rule, start, stop):
        slots = np.arange(start * (rule.before + 1), stop * (rule.before + 1))
        return np.stack([slots // (rule.before + 1), slots])

    def returns(self, ids, n, gamma, rewards):
        windows, counts = self.after(ids, n, False)
        sums = [self.take(path, windows) @ gamma ** np.arange(n) for path in rewards]
        return (last := ids + counts - 1), sums, gamma**counts * ~self.terminated(last)


class Gatherer:
    def __init__(self, listed, paths):
        self.steps, self.fields = listed.steps, {path: listed.fields[path] for path in paths}

    def fill(self, batch, ids):
        arrays = [np.empty(ids.shape + field.shape, field.dtype) for field in self.fields.values()]
        self.gather(ids, arrays)
        for path, array in zip(self.fields, arrays, strict=True):
            set_leaf(batch, path, array)

    def gather(self, ids, arrays, offset=0, places=None):
        rows = range(offset, offset + ids.size) if places is None else places.ravel()
        for (path, field), array in zip(self.fields.items(), arrays, strict=True):
            for row, id in zip(rows, ids.flat, strict=True):
                array.reshape(-1, *field.shape)[row] = self.steps[id][path] if id >= 0 else 0
