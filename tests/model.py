"""A task as plain lists: slow, and obviously right."""

from dataclasses import dataclass, field


@dataclass
class Episode:
    ids: list = field(default_factory=list)
    ended: bool = False


@dataclass
class Stream:
    episodes: list = field(default_factory=list)
    alive: bool = True

    @property
    def open_episode(self):
        return self.episodes[-1] if self.episodes and not self.episodes[-1].ended else None


class Model:
    def __init__(self, capacity):
        self.capacity = capacity
        self.steps = []
        self.start = 0
        self.streams = []

    @property
    def stop(self):
        return len(self.steps)

    def stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    def add(self, stream, step):
        if stream.open_episode is None:
            stream.episodes.append(Episode())
        stream.episodes[-1].ids.append(self.stop)
        stream.episodes[-1].ended = bool(step["terminals"] or step["truncations"])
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

    def whole_episodes(self):
        episodes = (episode for stream in self.streams for episode in stream.episodes)
        return sorted(episode.ids for episode in episodes if episode.ended and episode.ids[0] >= self.start)
