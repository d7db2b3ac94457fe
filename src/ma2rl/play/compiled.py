"""Playing a JAX environment. `play` is the one loop that steps it."""

import functools
import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from ma2rl.backend import runtime
from ma2rl.backend.branching import rarely
from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.keys import as_key
from ma2rl.backend.slices import in_slices
from ma2rl.core.neighbours import size_as_read
from ma2rl.core.network import Memory
from ma2rl.core.players import Player, bot_of, told
from ma2rl.core.spaces import decode
from ma2rl.core.trees import over, stack, take, zero_where
from ma2rl.core.types import Observation, Rollout, Size
from ma2rl.envs import Env
from ma2rl.envs.asking import ask_with_rows, blamed
from ma2rl.play import base
from ma2rl.play.base import Kept, Results, Source, Step, bare, episode_keys, never_ended

# Episodes run in batches of about this many rows, which bounds the memory taken.
ROWS_PER_BATCH = 50_000
MAX_BATCH = 256
# Of such a batch, the share that runs at once if its episodes are kept whole.
KEPT_SHARE = 0.125
# Steps between looks at whether all have ended. Time limits tend to be multiples of it.
STRETCH = 5


class Runner(eqx.Module):
    """One of the parallel episodes, between steps. All zeros is one that has yet to start."""

    env_state: Any
    memory: Memory
    running: Bool[Array, ""]


class Keys(eqx.Module):
    """For each use at each step, under the axes `time env`."""

    reset: PRNGKeyArray | None
    """Without it, an episode that has ended does not start again, and its steps mean nothing."""
    observe: PRNGKeyArray
    step: PRNGKeyArray
    successor: PRNGKeyArray
    player: PRNGKeyArray


def play(
    env: Env[Any],
    player: Player,
    runners: Runner,
    keys: Keys,
    perturbation: Float[Array, "env agent score"] | None = None,
    *,
    successors: bool = True,
    whole: bool = False,
) -> tuple[Runner, Step]:
    """Steps keep what the player reads of each observation, or the `whole`."""
    observe = env.observe if whole else functools.partial(observed, env, player)

    def advance(runner: Runner, inputs: tuple[Keys, Any]) -> tuple[Runner, Step]:
        (key, draws), state = inputs, runner.env_state
        if key.reset is not None:
            state = _running_state(env, runner, key.reset)
        observation, board = observe(key.observe, state), env.board(state)
        decision, memory, output = player(observation, runner.memory, draws)
        state, outcome = env.step(key.step, state, decode(env.layout.action_space, decision.action))
        successor: Any = observe(key.successor, state) if successors else None
        kept = Rollout(observation, decision, outcome, successor)
        step = Step(kept, output, env.enemy_targets(state), (board, env.board(state)))
        return Runner(state, zero_where(outcome.done, memory), ~outcome.done), step

    draws = over(2, lambda key: player.draw(key, env.size))(keys.player)
    if perturbation is not None:
        draws = replace(draws, perturbation=jax.lax.broadcast(perturbation, keys.player.shape[:1]))
    rows = env.size.agents * size_as_built(env, player.neighbours).rows
    advance_all = in_slices(for_cpu(jax.vmap(advance)), len(runners.running), rows)
    return jax.lax.scan(advance_all, runners, (keys, draws))


def size_as_built(env: Env[Any], neighbours: int) -> Size:
    return size_as_read(env.size, neighbours) if env.finds_neighbours else env.size


def observed(env: Env[Any], player: Player, key: PRNGKeyArray, state: Any) -> Observation:
    if 0 < player.neighbours < env.size.rows:
        return player.read(env.observe_near(key, state, player.neighbours))
    return player.read(env.observe(key, state))


def _running_state(env: Env[Any], runner: Runner, key: PRNGKeyArray) -> Any:
    if env.resets_rarely:
        return rarely(~runner.running, env.reset, (key,), runner.env_state)
    return jax.lax.cond(runner.running, lambda: runner.env_state, lambda: env.reset(key))


def first_runner(env: Env[Any], player: Player, key: PRNGKeyArray) -> Runner:
    return Runner(env.reset(key), player.blank_memory(env.size), jnp.array(True))


class CompiledSource(Source):
    """It compiles once, however often a player's weights change."""

    def __init__(self, env: Env[Any]) -> None:
        self._env = env
        self._start, self._outcomes, self._experience, self._whole_step, self._next_seen = (
            runtime.jit(functools.partial(function, env))
            for function in (_start, _outcomes, _experience, _whole_step, _next_seen)
        )

    def results(self, player: Player, episodes: int, seed: int) -> Generator[Results, None, None]:
        if bot_of(player):
            for number, key in enumerate(episode_keys(seed, episodes)):
                steps = (step.kept for _, step, _ in self.episode(player, key))
                members, outcome = stack(
                    (np.array(x.observation.members), x.outcome) for x in steps
                )
                yield Results(np.full(len(members), number), members, outcome)
            return
        most = self._at_once(player.neighbours)
        for episode, kept in self._in_batches(self._outcomes, player, range(episodes), seed, most):
            yield Results(episode, *kept)

    def experience(self, player: Player, episodes: range, seed: int) -> Generator[Kept, None, None]:
        if bot_of(player):
            yield from ((n, bare(x, player)) for n, x in self._one_by_one(player, episodes, seed))
        else:
            most = max(1, int(KEPT_SHARE * self._at_once(neighbours=0)))
            yield from self._in_batches(self._experience, player, episodes, seed, most)

    def steps(self, player: Player, episodes: int, seed: int) -> Generator[Step, None, None]:
        for key in episode_keys(seed, episodes):
            yield from (step for _, step, _ in self.episode(player, key))

    def episode(self, player: Player, key: np.ndarray) -> Iterator[tuple[Any, Step, Any]]:
        """Its steps, each between the task's two states. A user's function is asked before each."""
        env, script = self._env, (bot := bot_of(player)) and blamed(bot)
        player = jax.device_put(player)
        underway = self._start(player, key[None])
        after = take(jax.device_get(underway[0].env_state), 0)
        for _ in range(base.MAX_EPISODE_STEPS):
            if script:
                seen = take(jax.device_get(self._next_seen(underway)), 0)
                codes = env.ask(script, after, seen)
                codes = ask_with_rows(script, env.layout, seen) if codes is None else codes
                player = told(player, codes)
            underway, _, steps = self._whole_step(player, underway)
            before, after = after, take(jax.device_get(underway[0].env_state), 0)
            yield before, (step := take(jax.device_get(steps), (0, 0))), after
            if step.kept.outcome.done:
                return
        raise never_ended(f"the {env.layout.family} task")

    def close(self) -> None:
        """Nothing runs outside compiled code."""

    def _one_by_one(self, player: Player, episodes: range, seed: int) -> Iterator[Kept]:
        keys = episode_keys(seed, episodes.stop)
        for number in episodes:
            steps = [step.kept for _, step, _ in self.episode(player, keys[number])]
            yield np.full(len(steps), number), stack(steps)

    def _at_once(self, neighbours: int) -> int:
        own = size_as_built(self._env, neighbours)
        agents, rows, _ = max(own, self._env.other_side or own)
        return max(1, min(ROWS_PER_BATCH // (agents * rows), MAX_BATCH))

    def _in_batches(
        self, program: Any, player: Player, episodes: range, seed: int, most: int
    ) -> Iterator[tuple[Int[np.ndarray, " step"], Any]]:
        batches = math.ceil(len(episodes) / most)
        numbers = episodes.start + np.arange(batches * math.ceil(len(episodes) / batches))
        keys = episode_keys(seed, numbers[-1] + 1)
        for batch in numbers.reshape(batches, -1):
            for running, kept in self._to_the_end(program, player, keys[batch]):
                counted = running & (batch < episodes.stop)
                yield np.broadcast_to(batch, counted.shape)[counted], take(kept, counted)

    def _to_the_end(
        self, program: Any, player: Player, keys: np.ndarray
    ) -> Iterator[tuple[Bool[np.ndarray, "time env"], Any]]:
        """Stretches of steps, each with whether its episodes were still running."""
        player = jax.device_put(player)
        state, ended, steps = self._start(player, keys), np.zeros(len(keys), bool), 0
        while not ended.all():
            if steps >= base.MAX_EPISODE_STEPS:
                raise never_ended(f"the {self._env.layout.family} task")
            state, *answer = program(player, state)
            done, kept = jax.device_get(answer)
            ends = np.logical_or.accumulate(np.vstack([ended, done]))
            yield ~ends[:-1], kept
            ended, steps = ends[-1], steps + len(done)


Underway = tuple[Runner, PRNGKeyArray]
"""Each episode's runner, and the key from which its later ones are split."""


def _start(env: Env[Any], player: Player, keys: UInt32[Array, "env 2"]) -> Underway:
    def start(key: Array) -> Underway:
        chain, reset_key = jax.random.split(as_key(key))
        return first_runner(env, player, reset_key), chain

    return jax.vmap(start)(keys)


def _stretch(
    env: Env[Any], player: Player, state: Underway, length: int, *, whole: bool = False
) -> tuple[Underway, Step]:
    runners, chains = state
    chains, keys = jax.vmap(functools.partial(_unwound, length), out_axes=(0, 1))(chains)
    runners, steps = play(env, player, runners, keys, whole=whole)
    return (runners, chains), steps


def _outcomes(env: Env[Any], player: Player, state: Underway) -> tuple[Underway, Array, Any]:
    state, steps = _stretch(env, player, state, STRETCH)
    return state, steps.kept.outcome.done, (steps.kept.observation.members, steps.kept.outcome)


def _experience(env: Env[Any], player: Player, state: Underway) -> tuple[Underway, Array, Rollout]:
    state, steps = _stretch(env, player, state, STRETCH, whole=True)
    return state, steps.kept.outcome.done, bare(steps.kept, player)


def _whole_step(env: Env[Any], player: Player, state: Underway) -> tuple[Underway, Array, Step]:
    state, steps = _stretch(env, player, state, 1)
    return state, steps.kept.outcome.done, steps


def _next_seen(env: Env[Any], state: Underway) -> Observation:
    """What the next step will observe."""
    runners, chains = state
    keys = jax.vmap(lambda chain: _unwound(1, chain)[1].observe[0])(chains)
    return jax.vmap(env.observe)(keys, runners.env_state)


def _unwound(length: int, chain: PRNGKeyArray) -> tuple[PRNGKeyArray, Keys]:
    """An episode's next keys. Each step splits its own from the chain, so stretches may differ."""

    def step(chain: PRNGKeyArray, _: None) -> tuple[PRNGKeyArray, Keys]:
        chain, observe, player, act = jax.random.split(chain, 4)
        return chain, Keys(None, observe, act, jax.random.split(chain, 4)[1], player)

    return jax.lax.scan(step, chain, length=length)
