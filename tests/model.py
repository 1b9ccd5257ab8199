"""A task as plain lists: slow, and obviously right."""

from dataclasses import dataclass, field


def by_agent(flag):
    return list(flag.values()) if isinstance(flag, dict) else [flag]


def is_terminal(step):
    return all(by_agent(step["terminals"]))


def is_last(step):
    return all(map(any, zip(by_agent(step["terminals"]), by_agent(step["truncations"]), strict=True)))


def is_jump(before, step):
    """An agent that is done need not go on from its last observation."""
    is_any_done = any(by_agent(before["terminals"]) + by_agent(before["truncations"]))
    return not is_any_done and any(step["obs"][part] != value for part, value in before["next_obs"].items())


@dataclass
class Episode:
    ids: list = field(default_factory=list)
    ended: bool = False
    follows_a_jump: bool = False
    labels: dict = field(default_factory=dict)


@dataclass
class Stream:
    episodes: list = field(default_factory=list)
    alive: bool = True
    place: int = 0  # For whoever makes its steps, as is the next.
    is_one_done: bool = False

    @property
    def open_episode(self):
        return self.episodes[-1] if self.episodes and not self.episodes[-1].ended else None


class Model:
    def __init__(self, capacity, cuts_at_jumps=False):
        self.cuts_at_jumps = cuts_at_jumps
        self.capacity = capacity
        self.steps = []
        self.start = 0
        self.erased = set()
        self.streams = []
        self.acknowledged = 0  # A consumer's stored offset.

    @property
    def stop(self):
        return len(self.steps)

    def stored_ids(self):
        return [id for id in range(self.start, self.stop) if id not in self.erased]

    def stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    def add(self, stream, step):
        if stream.open_episode is None:
            stream.episodes.append(Episode())
        elif self.cuts_at_jumps and is_jump(self.steps[stream.open_episode.ids[-1]], step):
            stream.episodes.append(Episode(follows_a_jump=True))
        stream.episodes[-1].ids.append(self.stop)
        stream.episodes[-1].ended = is_last(step)
        self.steps.append(step)
        self.resize(self.capacity)
        return self.stop - 1

    def end_episode(self, stream):
        if stream.open_episode is not None:
            stream.open_episode.ended = True

    def resize(self, capacity):
        self.capacity = capacity
        if capacity is not None:
            self.start = max(self.start, self.stop - capacity)

    def clear(self):
        self.start = self.stop

    def purge(self):
        """Return the ids that it erases."""
        episodes = self.episodes_by_id()
        ids = [id for id in self.stored_ids() if episodes[id].labels.get("discarded")]
        self.erased.update(ids)
        return ids

    def is_purged(self, episode):
        return next(id for id in episode.ids if id >= self.start) in self.erased

    def cut_streams(self):
        for stream in self.streams:
            stream.alive = False

    def can_resume(self, stream, with_open_episode):
        """Whether a writer can go on with a stream after a rewind. The stream's last step must be stored."""
        is_stored = bool(stream.episodes) and stream.episodes[-1].ids[-1] in self.stored_ids()
        return is_stored and (with_open_episode or stream.open_episode is None)

    def whole_episodes(self):
        episodes = (episode for stream in self.streams for episode in stream.episodes)
        stored = set(self.stored_ids())
        return sorted(episode.ids for episode in episodes if episode.ended and episode.ids[0] in stored)

    def episodes_by_id(self):
        return {id: episode for stream in self.streams for episode in stream.episodes for id in episode.ids}

    def stored_jumps(self):
        episodes = (episode for stream in self.streams for episode in stream.episodes)
        return sum(episode.follows_a_jump and episode.ids[0] >= self.start for episode in episodes)

    def runs(self, cross=False):
        """(ids, whether more may follow) of each episode, or with `cross` of each stream."""
        for stream in self.streams:
            episodes = [episode.ids for episode in stream.episodes]
            runs = [[id for ids in episodes for id in ids]] if cross and episodes else episodes
            for ids in runs:
                yield ids, ids is runs[-1] and stream.alive and (cross or not stream.episodes[-1].ended)

    def positions(self):
        return {id: position for ids, _ in self.runs() for position, id in enumerate(ids)}

    def n_step_windows(self, n):
        return sorted(
            ids[i : i + n]
            for ids, growing in self.runs()
            for i in range(len(ids))
            if ids[i] >= self.start and (i + n <= len(ids) or not growing)
        )

    def histories(self, k):
        """By id."""
        return {
            id: ([-1] * k + [earlier for earlier in ids[:i] if earlier >= self.start])[-k:]
            for ids, _ in self.runs()
            for i, id in enumerate(ids)
        }

    def sequences(self, length, pad, stride, cross):
        """(ids, the steps that the rows show) of each window; -1 stands for padding and for zeros."""
        before, after = (0, length - 1) if pad is True else pad or (0, 0)
        positions = self.positions()
        windows = []
        for ids, growing in self.runs(cross):
            for first in range(-before, len(ids)):
                places = range(first, first + length)
                overhang = places[-1] - (len(ids) - 1)
                if (
                    ids[max(first, 0)] < self.start
                    or (first if first < 0 else positions[ids[first]]) % stride
                ):
                    continue
                if overhang > (0 if growing else after):
                    continue
                window = [ids[place] if 0 <= place < len(ids) else -1 for place in places]
                edges = [ids[min(max(place, 0), len(ids) - 1)] for place in places]
                windows.append((window, window if pad is True else edges))
        return windows
