"""Tasks with known answers, and an algorithm small enough to compile in a moment."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ma2rl import ActorCritic, Algorithm, Choice, Network, Output
from ma2rl.core.types import Decision, Layout, Observation, Outcome, Rollout, Size
from ma2rl.envs.base import Env, Family
from ma2rl.nn import GRU, Linear

LAYOUT = Layout("toy", features=("one", "cue"), own_actions=("heads", "tails"))


class State(NamedTuple):
    time: jax.Array
    coins: jax.Array


class Toy(Env):
    """Each agent gets a coin at the start, which it may be shown as a cue."""

    layout = LAYOUT

    def __init__(self, agents):
        self.size = Size(agents, rows=agents + 1)

    def reset(self, key):
        return State(jnp.int32(0), jax.random.bernoulli(key, shape=(self.size.agents,)))

    def observe(self, key, state):
        return self.showing(0.0)

    def showing(self, cue, *, alive=True, legal=(True, True)):
        agents, rows, _ = self.size
        entities = jnp.ones((agents, rows, 2)).at[:, 0, 1].set(cue)
        return Observation.of_team(entities, True, jnp.asarray(legal), alive=alive)

    def step(self, key, state, actions):
        state = State(state.time + 1, state.coins)
        return state, self.outcome(state, actions)

    def outcome(self, state, actions):
        raise NotImplementedError


def outcome(reward, *, terminated=False, truncated=False, won=False):
    return Outcome(jnp.float32(reward), *map(jnp.asarray, (terminated, truncated, won)))


class Wage(Toy):
    """Pays 1 for each agent and step, and is cut after 3. Only the first agent outlives step 1."""

    def observe(self, key, state):
        return self.showing(0.0, alive=(np.arange(self.size.agents) == 0) | (state.time == 0))

    def outcome(self, state, actions):
        return outcome(self.size.agents, truncated=state.time == 3)


class Recall(Toy):
    """Coins show at the first step only. The third pays the share of agents that name theirs."""

    has_wins = True

    def observe(self, key, state):
        return self.showing(jnp.where(state.time == 0, 2.0 * state.coins - 1, 0.0))

    def outcome(self, state, actions):
        last, right = state.time == 3, actions == state.coins
        return outcome(last * right.mean(), terminated=last, won=last & right.all())


class Lottery(Toy):
    """On the first coin: a win at step 1 that pays 1, or a timeout at step 20 that pays 20."""

    has_wins = True

    def outcome(self, state, actions):
        lucky = state.coins[0]
        return outcome(1, terminated=lucky, truncated=~lucky & (state.time == 20), won=lucky)


class Hopeless(Toy):
    """Its first two rewards vary and cancel, and it is never won."""

    has_wins = True

    def outcome(self, state, actions):
        last = state.time == 3
        ending = outcome(jnp.where(last, actions.mean(), 2 * state.time - 3), terminated=last)
        return dataclasses.replace(ending, info={"return": ending.reward})


class Stuck(Wage):
    """Breaks the contract: nothing is legal."""

    def observe(self, key, state):
        return self.showing(0.0, legal=(False, False))


TOYS = {"wage": Wage, "recall": Recall, "lottery": Lottery, "stuck": Stuck, "hopeless": Hopeless}
FAMILY = Family("toy", lambda name, agents=2: TOYS[name](agents), examples={})


class Reactive(Network):
    """Linear in the agent's own row."""

    head: Linear

    def __init__(self, features, outputs, rng):
        self.head = Linear(features, outputs, rng=rng)

    def decide(self, view, percept, recalled, noise):
        return Output(self.head(view.entities[0]))


class Recurrent(Network):
    """A GRU over the agent's own row."""

    gru: GRU
    head: Linear

    def __init__(self, features, outputs, rng):
        self.gru, self.head = GRU(features, 6, rng=rng), Linear(6, outputs, rng=rng)

    def blank_memory(self, rows):
        return jnp.zeros(self.gru.width)

    def perceive(self, view, noise):
        return self.gru.project(view.entities[0])

    def remember(self, percept, memory, noise):
        memory = self.gru.step(percept, memory)
        return memory, memory

    def decide(self, view, percept, recalled, noise):
        return Output(self.head(recalled))


def _build(layout, size, settings, rng):
    features = len(layout.features)
    return ActorCritic(
        Recurrent(features, len(layout.own_actions), rng), Reactive(features, 1, rng)
    )


ALGORITHM = Algorithm("toy", _build)


def random_outcome(rng, *shape):
    """About one step in five ends its episode, and as many are cut."""
    kind = rng.integers(5, size=shape)
    reward = rng.normal(size=shape).astype(np.float32)
    return Outcome(reward, kind == 0, kind == 1, won=(kind == 0) & (reward > 0))


def random_rollout(rng, actor, layout, size, *batch):
    """NumPy noise under the axes `batch`, with some agents dead and some rows hidden."""
    team, actions = (*batch, size.agents), len(layout.own_actions) + size.targets

    def normal(*shape):
        return rng.normal(size=(*team, *shape)).astype(np.float32)

    def drawn(like):
        if isinstance(like, Choice):
            return Choice(drawn(like.gumbel), np.zeros_like(drawn(like.chosen)))
        return normal(*like.shape)

    def observation():
        return Observation(
            entities=np.abs(normal(size.rows, len(layout.features))),
            visible=(normal(size.rows) > 0) | (np.arange(size.rows) == 0),
            present=np.ones((*team, size.rows), bool),
            target_rows=rng.integers(size.rows, size=(*team, size.targets), dtype=np.int32),
            action_mask=np.ones((*team, actions), bool),
            alive=normal() > -0.7,
        )

    memory, noise = jax.eval_shape(
        lambda: (actor.blank_memory(size.rows), actor.blank_noise(size.rows))
    )
    noise = jax.tree.map(drawn, noise, is_leaf=lambda part: isinstance(part, Choice))
    decision = Decision(
        memory=jax.tree.map(drawn, memory),
        noise=noise,
        action=rng.integers(actions, size=team, dtype=np.int32),
        log_probability=normal() / 10 - np.float32(np.log(actions)),
    )
    return Rollout(observation(), decision, random_outcome(rng, *batch), observation())


class Echo(Network):
    """Its scores are fixed, and its memory is its last action."""

    scores: int = eqx.field(static=True)

    def blank_memory(self, rows):
        return jnp.zeros(2)

    def decide(self, view, percept, recalled, noise):
        return Output(jnp.linspace(-0.5, 0.5, self.scores))

    def after_action(self, memory, action):
        return jnp.zeros(2) + action
