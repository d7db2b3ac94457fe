"""Tiny tasks, each with one difficulty and a known best return. `checkup.py` trains on them all."""

import abc
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import ma2rl

State = dict[str, Any]
MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
MOVE_NAMES = ("stay", "right", "left", "up", "down")


class Tiny(ma2rl.Env[State]):
    """Keeps the time. Unless a task says otherwise, all is in sight and every action is legal."""

    size = ma2rl.Size(agents=1, rows=1)
    limit: int
    best: float
    """The best policy's expected return."""
    steps = "200k"
    steady = False
    """Whether every score from a fifth of the run on counts, and not only the last."""

    def for_scoring(self) -> "Tiny":
        return self

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray) -> State: ...

    @abc.abstractmethod
    def rows(self, state: State) -> Any:
        """Anything that reshapes to `agent row feature`."""

    @abc.abstractmethod
    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        """What changed in the state, the reward, and whether the episode has ended."""

    def reset(self, key: PRNGKeyArray) -> State:
        return self.start(key) | {"time": 0}

    def observe(self, key: PRNGKeyArray, state: State) -> ma2rl.Observation:
        agents, rows, targets = self.size
        return ma2rl.Observation.of_team(
            jnp.asarray(self.rows(state), float).reshape(agents, rows, -1),
            state.get("visible", True),
            np.ones(len(self.layout.own_actions) + targets, bool),
            alive=state.get("alive", True),
            target_rows=np.arange(rows - targets, rows),
        )

    def step(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, ma2rl.Outcome]:
        changes, reward, ended = self.move(key, state, actions)
        time = state["time"] + 1
        flags: Any = (ended, time == self.limit, False)
        return state | changes | {"time": time}, ma2rl.Outcome(reward, *flags)


class Follow(Tiny):
    """Follow a mark that drifts along a line, until a time limit. Every reward is negative."""

    layout = ma2rl.Layout("follow", ("x", "dx"), ("left", "stay", "right"))
    limit = 20
    # At each step, the mean distance from the mark to the nearest place that can be reached.
    best = -sum(
        np.abs((np.linspace(0, 0.1, 10_001) * time + 0.1) % 0.2 - 0.1).mean()
        for time in range(1, limit + 1)
    )

    def start(self, key: PRNGKeyArray) -> State:
        return {"x": 0.0, "mark": 0.0, "speed": jax.random.uniform(key, minval=-0.1, maxval=0.1)}

    def rows(self, state: State) -> Any:
        return [state["x"], state["mark"] - state["x"]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        x, mark = state["x"] + 0.2 * (actions[0] - 1), state["mark"] + state["speed"]
        return {"x": x, "mark": mark}, -jnp.abs(mark - x), False


class Walk(Tiny):
    """Walk to a goal that lies six moves away, and stay there."""

    layout = ma2rl.Layout("walk", ("self", "x", "y", "dx", "dy"), MOVE_NAMES)
    size = ma2rl.Size(agents=1, rows=2)
    limit, best = 20, -(5.0 + 4 + 3 + 2 + 1)

    def start(self, key: PRNGKeyArray) -> State:
        place_key, across_key, sign_key = jax.random.split(key, 3)
        place, across = jax.random.randint(place_key, (2,), -4, 5), draw(across_key, 7)
        offset = jnp.array([across, 6 - across]) * jax.random.rademacher(sign_key, (2,))
        return {"place": place, "goal": place + offset}

    def rows(self, state: State) -> Any:
        return [[1, *state["place"], 0, 0], [0, 0, 0, *(state["goal"] - state["place"])]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        place = state["place"] + jnp.asarray(MOVES)[actions[0]]
        return {"place": place}, *self.verdict(jnp.abs(state["goal"] - place).sum())

    def verdict(self, distance: Array) -> tuple[Any, Any]:
        return -distance, False


class Bask(Walk):
    """Every reward is positive, and larger near the goal."""

    best = sum(1 / (1 + distance) for distance in range(1, 6)) + 15

    def verdict(self, distance: Array) -> tuple[Any, Any]:
        return 1 / (1 + distance), False


class Hurry(Walk):
    """Every step costs the same, and only reaching the goal stops that."""

    limit, best = 40, -6

    def verdict(self, distance: Array) -> tuple[Any, Any]:
        return -1, distance == 0


class Sparse(Walk):
    """Only the goal pays. Random play finds it once in a hundred episodes."""

    limit, best = 12, 1

    def verdict(self, distance: Array) -> tuple[Any, Any]:
        return distance == 0, distance == 0


class Survive(Tiny):
    """Balance on a ridge in a wind. Every step pays the same, until a fall."""

    layout = ma2rl.Layout("survive", ("x", "speed"), ("left", "stay", "right"))
    limit = best = 100

    def start(self, key: PRNGKeyArray) -> State:
        return {"x": jax.random.uniform(key, minval=-0.2, maxval=0.2), "speed": 0.0}

    def rows(self, state: State) -> Any:
        return [state["x"], state["speed"]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        wind = jax.random.uniform(key, minval=-0.02, maxval=0.02)
        speed = state["speed"] + 0.05 * (state["x"] + actions[0] - 1) + wind
        return {"x": state["x"] + speed, "speed": speed}, 1, jnp.abs(state["x"] + speed) > 1


class Delayed(Tiny):
    """The first action must match a cue. It is paid 20 steps later, and leaves no trace."""

    layout = ma2rl.Layout("delayed", ("first", "cue"), ("heads", "tails"))
    limit, best = 21, 1

    def start(self, key: PRNGKeyArray) -> State:
        return {"cue": draw(key, 2), "right": False}

    def rows(self, state: State) -> Any:
        return [state["time"] == 0, state["cue"]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        right = jnp.where(state["time"] == 0, actions[0] == state["cue"], state["right"])
        last = state["time"] == self.limit - 1
        return {"right": right}, last & right, last


class Recall(Tiny):
    """A cue shows in the agent's own row at the first step. The fifth action must match it."""

    layout = ma2rl.Layout("recall", ("cue", "asked"), ("heads", "tails"))
    limit, best = 5, 1

    def start(self, key: PRNGKeyArray) -> State:
        return {"cue": draw(key, 2)}

    def rows(self, state: State) -> Any:
        return [(state["time"] == 0) * (2 * state["cue"] - 1), state["time"] == self.limit - 1]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        last = state["time"] == self.limit - 1
        return {"visible": self.in_sight(False)}, last & (actions[0] == state["cue"]), last

    def reset(self, key: PRNGKeyArray) -> State:
        return super().reset(key) | {"visible": self.in_sight(True)}

    def in_sight(self, first: bool) -> Array:
        return jnp.array([True, first][: self.size.rows])


class Glimpse(Recall):
    """The cue is another entity, seen once. The twentieth action must match it."""

    size = ma2rl.Size(agents=1, rows=2)
    limit = 20

    def rows(self, state: State) -> Any:
        return [[0, state["time"] == self.limit - 1], [2 * state["cue"] - 1, 0]]


class Alike(Tiny):
    """Two agents must take the same one of five doors, and never the one that is shut."""

    layout = ma2rl.Layout("alike", tuple(f"shut_{door}" for door in "abcde"), tuple("abcde"))
    size = ma2rl.Size(agents=2, rows=1)
    limit = best = 4

    def start(self, key: PRNGKeyArray) -> State:
        return {"shut": draw(key, 5)}

    def rows(self, state: State) -> Any:
        return [jax.nn.one_hot(state["shut"], 5)] * 2

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        return self.start(key), (actions[0] == actions[1]) & (actions[0] != state["shut"]), False


class Unlike(Tiny):
    """Two agents that share their weights must take different doors. Only their heights differ."""

    layout = ma2rl.Layout("unlike", ("self", "height"), ("a", "b"))
    size = ma2rl.Size(agents=2, rows=2)
    limit = best = 4

    def start(self, key: PRNGKeyArray) -> State:
        return {"heights": jax.random.permutation(key, 6)[:2]}

    def rows(self, state: State) -> Any:
        first, second = state["heights"]
        return [[[1, first], [0, second]], [[1, second], [0, first]]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        return self.start(key), actions[0] != actions[1], False


class Deaths(Tiny):
    """Each of four agents dies unless it dodges away from its threat. The living are paid."""

    layout = ma2rl.Layout("deaths", ("threat",), ("left", "right"))
    size = ma2rl.Size(agents=4, rows=1)
    limit, best = 12, 48

    def start(self, key: PRNGKeyArray) -> State:
        return {"threats": jax.random.rademacher(key, (4,)), "alive": jnp.ones(4, bool)}

    def rows(self, state: State) -> Any:
        return state["threats"]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        alive = state["alive"] & (actions == (state["threats"] < 0))
        return self.start(key) | {"alive": alive}, alive.sum(), ~alive.any()


class Targets(Tiny):
    """Of 24 targets on a ring, pick the one that lies in the direction that the agent faces."""

    layout = ma2rl.Layout("targets", ("self", "east", "north"), ("wait",), targeted=True)
    size = ma2rl.Size(agents=1, rows=25, targets=24)
    limit = best = 4

    def start(self, key: PRNGKeyArray) -> State:
        order_key, facing_key = jax.random.split(key)
        return {"spots": jax.random.permutation(order_key, 24), "facing": draw(facing_key, 24)}

    def rows(self, state: State) -> Any:
        angles = jnp.append(state["facing"], state["spots"]) * (2 * np.pi / 24)
        return jnp.column_stack([np.arange(25) == 0, jnp.cos(angles), jnp.sin(angles)])

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        return self.start(key), jnp.append(-1, state["spots"])[actions[0]] == state["facing"], False


class Long(Tiny):
    """For 1,000 steps, fetch coins that each appear five moves away."""

    layout = ma2rl.Layout("long", ("dx", "fetched"), ("left", "stay", "right"))
    limit, best = 1000, 200

    def start(self, key: PRNGKeyArray) -> State:
        return {"dx": 5 * jax.random.rademacher(key, ()), "fetched": 0}

    def rows(self, state: State) -> Any:
        return [state["dx"], state["fetched"]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        dx = jnp.clip(state["dx"] - (actions[0] - 1), -10, 10)
        following = jnp.where(dx == 0, self.start(key)["dx"], dx)
        return {"dx": following, "fetched": state["fetched"] + (dx == 0)}, dx == 0, False


class Far(Tiny):
    """Go 60 cells down a road and stop. Random play never sees such large positions."""

    layout = ma2rl.Layout("far", ("x",), ("left", "stay", "right"))
    limit, best = 120, -sum(range(60))

    def start(self, key: PRNGKeyArray) -> State:
        return {"x": 0}

    def rows(self, state: State) -> Any:
        return state["x"]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        x = state["x"] + actions[0] - 1
        return {"x": x}, -jnp.abs(60 - x), False


class OddUnits(Walk):
    """`Walk` in other units. The goal's row keeps zeros for the position that it lacks."""

    def __init__(
        self, pay: float = 1, wage: float = 0, length: float = 1, origin: float = 0
    ) -> None:
        self.pay, self.wage, self.length, self.origin = pay, wage, length, origin
        self.best = pay * Walk.best + wage * self.limit

    def rows(self, state: State) -> Any:
        place = self.length * state["place"] + self.origin
        offset = self.length * (state["goal"] - state["place"])
        return [[1, *place, 0, 0], [0, 0, 0, *offset]]

    def verdict(self, distance: Array) -> tuple[Any, Any]:
        return self.wage - self.pay * distance, False


class Homeward(Walk):
    """`Walk` far from the origin. Two columns hold its place in row 0, and an offset in row 1."""

    layout = ma2rl.Layout("homeward", ("self", "x", "y"), MOVE_NAMES)

    def rows(self, state: State) -> Any:
        return [[1, *(50_000 + 50 * state["place"])], [0, *(50 * (state["goal"] - state["place"]))]]


class Windfall(Tiny):
    """Take the dearer of two orders. One time in 20, both are a thousand times the usual size."""

    layout = ma2rl.Layout("windfall", ("price",), targeted=True)
    size = ma2rl.Size(agents=1, rows=3, targets=2)
    limit, best = 1, 700

    def __init__(self, share: float = 0.05) -> None:
        self.share = share

    def for_scoring(self) -> Tiny:
        return Windfall(share=1)

    def start(self, key: PRNGKeyArray) -> State:
        size_key, price_key = jax.random.split(key)
        prices = jax.random.uniform(price_key, (2,))
        large = jax.random.uniform(size_key) < self.share
        return {"prices": jnp.where(large, 100 + 900 * prices, prices)}

    def rows(self, state: State) -> Any:
        return jnp.append(0, state["prices"])

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        price = state["prices"][actions[0]]
        # Scores are free of the luck of the draw.
        return {}, price if self.share < 1 else self.best * (price == state["prices"].max()), True


class Crowd(Tiny):
    """Each of four agents earns less for every living mate, and may jump. All should stay."""

    layout = ma2rl.Layout("crowd", ("time",), ("stay", "jump"))
    size = ma2rl.Size(agents=4, rows=1)
    limit, best = 10, 7

    def start(self, key: PRNGKeyArray) -> State:
        return {"alive": jnp.ones(4, bool)}

    def rows(self, state: State) -> Any:
        return [state["time"]] * 4

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        before, after = state["alive"], state["alive"] & (actions == 0)
        return {"alive": after}, before * (1.1 - 0.1 * before.sum()), ~after.any()


class Twins(Tiny):
    """Agents that see exactly the same must each take a door of their own."""

    layout = ma2rl.Layout("twins", ("self",), tuple("abcd"))
    limit = 1

    def __init__(self, agents: int = 4) -> None:
        self.size, self.best = ma2rl.Size(agents, rows=1), agents

    def start(self, key: PRNGKeyArray) -> State:
        return {}

    def rows(self, state: State) -> Any:
        return [1] * self.size.agents

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        return {}, (actions[:, None] == np.arange(4)).any(0).sum(), True


class Depot(Tiny):
    """Two robots start at one place on a line, and there is a job five moves to each side."""

    layout = ma2rl.Layout("depot", ("self", "dx"), ("left", "stay", "right"))
    size = ma2rl.Size(agents=2, rows=3)
    limit, best = 12, -2 * (4 + 3 + 2 + 1)

    def start(self, key: PRNGKeyArray) -> State:
        return {"x": jnp.zeros(2)}

    def rows(self, state: State) -> Any:
        return [[[1, 0], [0, -5 - x], [0, 5 - x]] for x in state["x"]]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        x = state["x"] + actions - 1
        return {"x": x}, -jnp.abs(np.array([[-5], [5]]) - x).min(1).sum(), False


class Shot(Tiny):
    """Walk 12 cells and shoot. The shot wins three times in ten, and nothing does better."""

    layout = ma2rl.Layout("shot", ("x",), ("left", "stay", "right"))
    limit, best, steps, steady, has_wins = 100, 0.3, "900k", True, True

    def __init__(self, lucky: bool = True) -> None:
        self.lucky = lucky

    def for_scoring(self) -> Tiny:
        return Shot(lucky=False)

    def start(self, key: PRNGKeyArray) -> State:
        return {"x": 0}

    def rows(self, state: State) -> Any:
        return state["x"]

    def move(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, Any, Any]:
        x = jnp.maximum(state["x"] + actions[0] - 1, 0)
        pay = jax.random.bernoulli(key, self.best) if self.lucky else self.best
        return {"x": x}, (x == 12) * pay, x == 12

    def step(self, key: PRNGKeyArray, state: State, actions: Array) -> tuple[State, ma2rl.Outcome]:
        state, outcome = super().step(key, state, actions)
        return state, dataclasses.replace(outcome, won=outcome.reward == 1)


class Late:
    """Match a cue that stays 0 for four fifths of the run. A host simulator can count that long."""

    possible_agents = ("agent",)
    best, steps, steady = 1, "200k", False

    def __init__(self, quiet: int = 2500) -> None:
        self.quiet = quiet

    def for_scoring(self) -> "Late":
        return Late(quiet=0)

    def action_space(self, agent: str) -> Any:
        return ma2rl.spaces.Discrete(2)

    def reset(self, seed: int, options: Any = None) -> tuple[Any, ...]:
        self.agents, self.cue = ["agent"], seed % 2 * (self.quiet <= 0)
        return {"agent": {"entities": [[self.cue]], "visible": [True]}}, {}

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        self.agents, self.quiet = [], self.quiet - 1
        return {}, {"agent": float(actions["agent"] == self.cue)}, {"agent": True}, {}, {}

    def close(self) -> None:
        pass


def draw(key: PRNGKeyArray, count: int) -> Array:
    return jax.random.randint(key, (), 0, count)


KINDS: list[Any] = [Follow, Walk, Bask, Hurry, Sparse, Survive, Delayed, Recall, Glimpse, Alike]
KINDS += [Unlike, Deaths, Targets, Long, Far, Homeward, Windfall, Crowd, Twins, Depot, Shot, Late]
TASKS: dict[str, Callable[[], Tiny | Late]] = {
    **{kind.__name__.lower(): kind for kind in KINDS},
    "tiny-units": partial(OddUnits, pay=1e-6, length=1e-3, origin=10),
    "huge-units": partial(OddUnits, pay=1e6, wage=1e10, length=1e3, origin=1e7),
}


def make(name: str, scoring: bool = False) -> Tiny | Late:
    """For the command: `checkup_tasks.py:make,name=follow`."""
    return TASKS[name]().for_scoring() if scoring else TASKS[name]()
