"""The safety rules. Whatever a policy asks for, only this decides what the signals show."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from ma2rl.signals.arrays import padded
from ma2rl.signals.junctions import Junction
from ma2rl.signals.programs import PERMISSIVE, rank

Showing = tuple[float, str, str]
"""A time, a signal's name, and the state that it shows from then on."""


class Controller:
    """Times are in seconds since the episode began. Arrays are padded with zeros."""

    def __init__(self, junctions: Sequence[Junction], max_wait: float, tick: float) -> None:
        """SUMO changes a signal only once in a `tick`."""
        self._junctions, self._max_wait, self._tick = junctions, max_wait, tick
        self.ranks: Int[np.ndarray, "signal phase movement"] = padded(
            [[rank(phase.state[x.link]) for x in each.movements] for phase in each.program.phases]
            for each in junctions
        )
        # A permissive turn may never find a gap, so a movement is served by its best light.
        best = self.ranks.max(1, keepdims=True)
        self._serves = (self.ranks == best) & (best >= PERMISSIVE)
        self._least = padded([phase.least for phase in x.program.phases] for x in junctions)
        self._signals = np.arange(len(junctions))
        self.restart()

    def restart(self) -> None:
        self.phase = np.zeros(len(self._signals), int)
        """The one that shows, or that the signal is changing to."""
        self.green_since = np.zeros(len(self._signals))
        self.waited = np.zeros(self.ranks[:, 0].shape)
        """By movement: for how long it has called in vain."""

    def first_states(self) -> list[Showing]:
        return [(0.0, each.name, each.program.phases[0].state) for each in self._junctions]

    def hear(self, calling: Bool[np.ndarray, "signal movement"], seconds: float) -> None:
        unserved = self._serves.any(1) & ~self._serves[self._signals, self.phase]
        self.waited = np.where(calling & unserved, self.waited + seconds, 0.0)

    def legal(self, now: float) -> Bool[np.ndarray, "signal action"]:
        """Action 0 keeps the phase, and action 1 + p changes to phase p."""
        free = now >= self.green_since + self._least[self._signals, self.phase]
        overdue = self.waited.max(1) >= self._max_wait
        relieving = self._serves[self._signals, :, self.waited.argmax(1)]
        others = (self._least > 0) & (np.arange(self._least.shape[1]) != self.phase[:, None])
        changes = others & free[:, None] & (relieving | ~overdue[:, None])
        return np.column_stack([~(free & overdue), changes])

    def act(self, actions: Int[np.ndarray, " signal"], now: float) -> list[Showing]:
        """An illegal action gives way to the first legal one."""
        legal = self.legal(now)
        asked = legal & (np.arange(legal.shape[1]) == actions[:, None])
        chosen = np.where(asked.any(1), asked.argmax(1), legal.argmax(1))
        showings = []
        for signal in np.flatnonzero(chosen).tolist():
            junction, new, time = self._junctions[signal], chosen[signal] - 1, now
            for state, seconds, _ in junction.program.change(self.phase[signal], new):
                showings.append((time, junction.name, state))
                time += math.ceil(round(seconds / self._tick, 6)) * self._tick
            showings.append((time, junction.name, junction.program.phases[new].state))
            self.phase[signal], self.green_since[signal] = new, time
        return showings
