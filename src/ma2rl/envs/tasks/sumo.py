"""`sumo:city.sumocfg`: every traffic signal of a SUMO scenario is an agent."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ma2rl.core.paths import user_path
from ma2rl.core.settings import RunSettings
from ma2rl.core.types import Layout, Observation, Outcome, Size
from ma2rl.envs.base import Adaptation, Family, check_team_size
from ma2rl.envs.host import HostEnv, Simulator
from ma2rl.envs.workers.processes import isolated
from ma2rl.signals import FEATURES, City, Options, Table, generator
from ma2rl.signals.arrays import grown
from ma2rl.signals.city import Control
from ma2rl.signals.scenery import Snapshot
from ma2rl.signals.simulation import libsumo

LAYOUT = Layout("sumo", FEATURES, ("keep",), targeted=True, counted=("phase", "lane"))
GENERATED = "generated"
GENERATED_SIZE = Size(generator.SIGNALS, rows=22, targets=8)
SUMO_RUNS: tuple[Control, ...] = ("fixed", "actuated")
SECONDS_IN_AN_HOUR = 3600
# Seconds. A square root is steepest at 0, where this keeps one second from counting for much.
SMOOTHING = 3


class Signals(Simulator):
    """A signal's reward is minus the hours that the vehicles in its charge lose."""

    def __init__(self, scenario: Path | None, options: Options, size: Size, control: Control):
        """Without a `scenario`, each episode has a network of its own."""
        self._size, self._open = size, functools.partial(City, options=options, control=control)
        self._folder = None if scenario else tempfile.TemporaryDirectory(prefix="ma2rl-sumo-")
        self._city = self._open(scenario) if scenario else None

    def reset(self, seed: int) -> Observation:
        rng = np.random.default_rng(seed)
        while True:
            if self._folder is not None:
                self._close_city()
                self._city = self._open(generator.generate(Path(self._folder.name), rng))
            table = self.city.reset(seed)
            if all(np.less_equal(_size_of(table), self._size)):
                return self._observation(table)
            if self._folder is None:
                raise ValueError("the scenario's signals have changed since it was opened.")

    def step(self, actions: np.ndarray) -> tuple[Observation, Outcome]:
        signals = len(self.city.junctions)
        table, time_lost, scores = self.city.step(actions[:signals])
        if self._folder is not None:  # Or the few jammed networks would drown out the rest.
            time_lost = np.sqrt(np.maximum(time_lost, 0) + SMOOTHING)
        reward = grown(-time_lost / SECONDS_IN_AN_HOUR, (self._size.agents,))
        outcome: Any = reward, np.False_, np.bool_(scores is not None), np.False_, scores or {}
        return self._observation(table), Outcome(*outcome)

    def render(self) -> Snapshot:
        return self.city.snapshot()

    def agent_name(self, index: int) -> str:
        return f"signal {self.city.junctions[index].name}"

    def close(self) -> None:
        self._close_city()
        if self._folder is not None:
            self._folder.cleanup()

    @property
    def city(self) -> City:
        assert self._city is not None
        return self._city

    def _close_city(self) -> None:
        if self._city is not None:
            self._city.close()

    def _observation(self, table: Table) -> Observation:
        agents, rows, targets = self._size
        shapes = (rows, len(FEATURES)), (rows,), (rows,), (targets,), (1 + targets,)
        parts: list[Any] = [grown(x, (agents, *to)) for x, to in zip(table, shapes, strict=True)]
        entities, visible, present, target_rows, action_mask = parts
        places: Any = grown(self.city.places.astype(np.float32), (agents, 2))
        flags = visible, present, target_rows, action_mask, present[:, 0]
        return Observation(entities, *flags, places=places)


def make(
    name: str,
    reach: float = Options.reach,
    failed: float = Options.failed,
    interval: float = Options.interval,
    max_wait: float = Options.max_wait,
    seconds: float | None = None,
) -> HostEnv:
    options = Options(reach, failed, interval, max_wait, seconds)
    scenario = None if name == GENERATED else user_path(name).absolute()
    size = isolated(f"sumo:{name}", lambda _: _measured(scenario, options), RunSettings())
    check_team_size(size.agents)

    def start(control: Control) -> Callable[[], Simulator]:
        return functools.partial(Signals, scenario, options, size, control)

    return HostEnv(
        LAYOUT,
        size,
        has_wins=False,
        start=start("actions"),
        rewards_by_agent=True,
        adaptation=Adaptation(reward="own"),
        gives_places=True,
        exclusive=True,
        own_scripts={control: start(control) for control in SUMO_RUNS},
    )


def _measured(scenario: Path | None, options: Options) -> Size:
    if scenario is None:
        libsumo()  # Each of these says what is not installed.
        generator.netconvert()
        return GENERATED_SIZE
    with City(scenario, options) as city:
        return _size_of(city.reset(seed=0))


def _size_of(table: Table) -> Size:
    signals, rows = table.present.shape
    return Size(signals, rows, table.target_rows.shape[1])


FAMILY = Family(
    "sumo",
    make,
    examples={
        "sumo:city.sumocfg": "the traffic signals of your SUMO scenario (needs the sumo extra)",
        "sumo:generated,failed=0.3": "a new random network in each episode, with failed detectors",
    },
    defaults={
        # SUMO needs a process for each copy, and an hour of traffic is 1,200 steps.
        **{"envs": 8, "horizon": 64, "minibatches": 4, "steps": 120_000, "eval_episodes": 5},
        **{"gamma": 0.97, "gae_lambda": 0.85, "truncation": "bootstrap", "learning_rate": 1e-3},
        "agent_ids": False,
    },
)
