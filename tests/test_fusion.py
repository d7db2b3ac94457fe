"""Fusing teammates' tracks, against where the entities really are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skirmish import quick_jit

from ma2rl.algorithms.fusion import Fusion, Sent
from ma2rl.algorithms.tracks import Tracks
from ma2rl.core.messages import MOST_TRACKS, entity_ids
from ma2rl.core.types import Geometry, Layout
from ma2rl.envs.base import own_row_first

FEATURES = ("dx", "dy", "x", "y")
PLACED = Layout("made-up", FEATURES, geometry=Geometry(("dx", "dy"), 2.0, ("x", "y")))
UNPLACED = Layout("made-up", FEATURES, geometry=Geometry(("dx", "dy"), 2.0))
# Three agents, and then what else there is.
WORLD = np.random.default_rng(0).uniform(-5, 5, (40, 2))


def knowing(agent, sightings, ids=None, world=WORLD):
    """An agent's tracks. `sightings` has, by entity, the steps since it saw it and its doubt."""
    ids = own_row_first(3, 6)[agent] if ids is None else np.array(ids)
    tracks = Tracks(*map(np.array, Tracks.blank(len(ids), len(FEATURES))))
    for row, entity in enumerate(ids):
        if row and entity in sightings:
            age, tracks.doubt[row] = sightings[entity]
            tracks.rows[row, :2] = 2 * (world[entity] - world[agent])
            tracks.recency[row] = 1 / (1 + age)
    return tracks, Sent.of(jnp.array([0, 0, *world[agent]]), tracks, jnp.array(ids))


def fused(layout, receiver, *senders, fixed_rows=True):
    fusion = Fusion(layout, np.random.default_rng(0))

    def fuse(receiver, senders):
        inbox = jnp.stack([fusion.to_send(sent) for _, sent in senders])
        return fusion(*receiver, inbox, jnp.ones(()), fixed_rows=fixed_rows)

    return jax.device_get(quick_jit(fuse)(receiver, senders))


def test_fixed_rows_are_numbered_as_the_built_in_tasks_order_them():
    assert_array_equal(entity_ids(jnp.arange(4)[:, None], 9), own_row_first(4, 9))


def test_a_heard_track_lies_where_its_entity_is_from_the_receiver():
    tracks, _, taken = fused(PLACED, knowing(1, {}), knowing(2, {4: (0, 0), 1: (0, 0)}))
    assert_array_equal(taken, [False, False, True, False, True, False])  # The sender, and 4
    assert_allclose(tracks.rows[taken, :2], 2 * (WORLD[[2, 4]] - WORLD[1]), atol=1e-5)


@pytest.mark.parametrize("common", [0, 1, 5], ids=["the receiver", "the sender", "a third"])
def test_without_positions_an_entity_that_both_know_joins_the_frames(common):
    receiver, sender = knowing(0, {common: (2, 0.3)}), knowing(1, {common: (2, 0.4), 4: (0, 0)})
    tracks, _, _ = fused(UNPLACED, receiver, sender)
    assert_allclose(tracks.rows[4, :2], 2 * (WORLD[4] - WORLD[0]), atol=1e-5)
    assert_allclose(tracks.doubt[4], {0: 0.4, 1: 0.3, 5: 0.5}[common], atol=1e-6)


def test_without_positions_or_a_common_entity_no_track_is_taken():
    assert not fused(UNPLACED, knowing(0, {3: (0, 0)}), knowing(1, {4: (0, 0)}))[2].any()


def test_the_choice_is_that_of_covariance_intersection():
    doubts, weights = np.array([0.9, 0.2, 0.5]), np.random.default_rng(0).dirichlet([0.1] * 3, 999)
    least = np.sqrt(1 / (weights @ doubts**-2)).min()
    teams = [knowing(agent, {3: (5 - agent, doubt)}) for agent, doubt in enumerate(doubts)]
    assert_allclose(fused(PLACED, *teams)[0].doubt[3], least, rtol=1e-3)


def test_a_sighting_that_comes_back_round_a_loop_counts_once():
    first = knowing(0, {3: (4, 0.5)})
    second, _, _ = fused(PLACED, knowing(1, {}), first)
    echo = second, Sent.of(jnp.array([0, 0, *WORLD[1]]), second, own_row_first(3, 6)[1])
    tracks, _, taken = fused(PLACED, first, echo, echo)
    assert second.recency[3] == tracks.recency[3] == pytest.approx(1 / 5) and not taken[3]
    assert tracks.doubt[3] == 0.5


def test_a_later_sighting_by_a_teammate_tells_the_velocity():
    earlier = WORLD - np.outer(np.arange(len(WORLD)) == 3, [0.4, -0.8])
    tracks, _, _ = fused(PLACED, knowing(0, {3: (5, 1)}, world=earlier), knowing(1, {3: (1, 0.1)}))
    assert_allclose(tracks.velocity[3, :2], 2 * np.array([0.4, -0.8]) / 4, atol=1e-5)


def test_unknown_entities_fill_blank_tracks_and_then_displace_further_ones():
    order = 3 + np.argsort(np.linalg.norm(WORLD[3:] - WORLD[0], axis=1))
    (near, next_near, third), (stale, in_sight) = order[:3], order[-2:]
    receiver = knowing(0, {stale: (3, 0.1), in_sight: (0, 0)}, [0, stale, -1, in_sight])
    sender = knowing(1, dict.fromkeys(order[:3], (0, 0)), [1, third, near, next_near])
    tracks, ids, _ = fused(PLACED, receiver, sender, sender, fixed_rows=False)
    assert_array_equal(ids, [0, next_near, near, in_sight])
    assert_allclose(tracks.rows[1:, :2], 2 * (WORLD[ids[1:]] - WORLD[0]), atol=1e-5)


def test_a_message_holds_the_sender_and_its_freshest_tracks():
    ages = dict(zip(range(1, 40), np.random.default_rng(0).permutation(39), strict=True))
    _, known = knowing(0, {entity: (age, 0.1) for entity, age in ages.items()}, range(40))
    sent = Sent.from_table(Fusion(PLACED, np.random.default_rng(0)).to_send(known))
    assert sent.ids[0] == 0
    assert set(sent.ids[1:].tolist()) == set(sorted(ages, key=ages.get)[: MOST_TRACKS - 1])
