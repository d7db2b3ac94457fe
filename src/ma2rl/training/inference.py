"""How far from the truth a policy puts hidden entities, beside two guesses that need no model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment

from ma2rl.core.settings import RunSettings
from ma2rl.core.types import NO_ID
from ma2rl.envs import DEFAULTS
from ma2rl.play.trace import Trace, check_geometry, tracer
from ma2rl.training.scoring import PolicySource, make_matches, usual_episodes

# The mean position is taken over this many episodes, so that the rest need not be kept.
EPISODES_FOR_MEAN = 32

Places = Float[np.ndarray, "time agent row 2"]


@dataclass(frozen=True)
class Inference:
    """Mean distances from a guess to a hidden entity, in the world's units. None without cases."""

    cases: int
    """How often, over all steps, an entity was hidden from a living agent."""
    inferred: float | None
    """Also None for a policy that fills in no hidden rows."""
    last_seen: float | None
    """Where that agent last saw the entity, or the mean position if it never has. It needs ids
    where rows change their order."""
    mean_position: float | None
    belief_in_hidden: float | None = None
    """The policy's mean chance that an entity exists, where it has seen it and it is hidden."""
    belief_in_gone: float | None = None
    """The same, where it has seen it and it is gone."""


def measure_inference(
    source: PolicySource,
    tasks: Sequence[str],
    *,
    episodes: int | None,
    seed: int,
    sample: bool | None = None,
    run: RunSettings = DEFAULTS,
) -> list[Inference]:
    """One result for each task, over the episodes that `score` plays."""
    matches = make_matches(source, tasks, sample=sample, run=run)
    for task, (env, _, _) in zip(tasks, matches, strict=True):
        check_geometry(task, env.layout)
    results = []
    for task, (env, player, _) in zip(tasks, matches, strict=True):
        play = tracer(env, player, run)
        count = episodes or usual_episodes(task)
        mean = mean_hidden_place(play(min(count, EPISODES_FOR_MEAN), seed))
        results.append(inference_errors(play(count, seed), mean))
    return results


def hidden_rows(trace: Trace) -> Bool[np.ndarray, "time agent row"]:
    """At each step on which the team acted, the entities that are there and out of sight."""
    return np.asarray(trace.exists & ~trace.observation.visible)[:-1]


def mean_hidden_place(traces: Iterable[Trace]) -> Float[np.ndarray, " 2"]:
    places = np.concatenate([_true_places(trace)[hidden_rows(trace)] for trace in traces])
    return places.mean(0, dtype=float) if len(places) else np.zeros(2)


def inference_errors(traces: Iterable[Trace], mean: Float[np.ndarray, " 2"]) -> Inference:
    """The references are paired as the policy's guesses are, so that all three meet one test."""
    cases, totals, beliefs = 0, dict[str, float](), np.zeros((2, 2))
    for trace in traces:
        truth, hidden = _true_places(trace), hidden_rows(trace)
        guesses = {"mean_position": np.broadcast_to(mean, truth.shape)}
        if (ids := trace.observation.ids) is None or (ids[:-1][hidden] != NO_ID).all():
            guesses["last_seen"] = _at_last_sighting(trace, truth, mean)
        if trace.output is not None and trace.output.inferred is not None:
            guesses["inferred"] = trace.places(trace.output.inferred)
        cases += int(hidden.sum())
        beliefs += _belief_totals(trace)
        for name, guess in guesses.items():
            rows = partners(trace, guess)
            misses = guess - np.take_along_axis(truth, rows[..., None], axis=2)
            totals[name] = totals.get(name, 0) + float(np.hypot(*misses[hidden].T).sum())
    means = {name: total / cases for name, total in totals.items() if cases}
    distances = map(means.get, ("inferred", "last_seen", "mean_position"))
    chances = (float(total / count) if count else None for total, count in beliefs)
    return Inference(cases, *distances, *chances)


def _belief_totals(trace: Trace) -> Float[np.ndarray, "2 2"]:
    """The sum and the count of the chances given to entities once seen: hidden, then gone."""
    if trace.output is None or trace.output.existence is None or trace.observation.ids is not None:
        return np.zeros((2, 2))
    seen, chances = trace.observation, trace.output.existence
    lost = np.logical_or.accumulate(seen.visible) & ~seen.visible & seen.alive[..., None]
    kinds = (np.asarray(lost & there)[:-1] for there in (trace.exists, ~trace.exists))
    return np.array([(chances[rows].sum(), rows.sum()) for rows in kinds])


def partners(trace: Trace, guess: Places) -> Int[np.ndarray, "time agent row"]:
    """The hidden entity that each guess is held against.

    That is its own row's or, if inferred rows have no identity, its match in the pairing of least
    total distance.
    """
    truth, hidden, output = _true_places(trace), hidden_rows(trace), trace.output
    rows = np.broadcast_to(np.arange(hidden.shape[-1]), hidden.shape).copy()
    if output is None or output.inferred is None or output.identified:
        return rows
    for at in map(tuple, np.argwhere(hidden.sum(-1) > 1)):
        among = np.flatnonzero(hidden[at])
        distances = np.linalg.norm(guess[at][among, None] - truth[at][among], axis=-1)
        rows[at][among] = among[linear_sum_assignment(np.nan_to_num(distances))[1]]
    return rows


def _true_places(trace: Trace) -> Places:
    return trace.places(trace.observation.entities[:-1])


def _at_last_sighting(trace: Trace, values: np.ndarray, blank: Any) -> np.ndarray:
    """For each row, the `values` that its entity had when that agent last saw it."""
    seen = trace.observation
    ids = np.broadcast_to(np.arange(values.shape[2]), seen.visible.shape)
    if seen.ids is not None:
        ids = np.unique(seen.ids, return_inverse=True)[1].reshape(ids.shape)
    agents = np.broadcast_to(np.arange(ids.shape[1])[:, None], ids.shape[1:])
    latest, recalled = np.full((len(agents), ids.max() + 1, *values.shape[3:]), blank), []
    for now, visible, own in zip(values, np.asarray(seen.visible), ids, strict=False):
        latest[agents[visible], own[visible]] = now[visible]
        recalled.append(latest[agents, own])
    return np.stack(recalled)
