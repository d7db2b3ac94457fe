"""Fusing teammates' tracks, against where the entities really are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close
from numpy.testing import assert_allclose, assert_array_equal
from skirmish import quick_jit

from ma2rl.algorithms.frames import Pose, joined
from ma2rl.algorithms.fusion import Fusion
from ma2rl.algorithms.sent import Sent
from ma2rl.algorithms.tracks import Tracks
from ma2rl.core.messages import MOST_TRACKS, entity_ids
from ma2rl.core.trees import stack
from ma2rl.core.types import Geometry, Layout
from ma2rl.envs.base import own_row_first

FEATURES = ("dx", "dy", "x", "y")
LAYOUT = Layout("made-up", FEATURES, geometry=Geometry(("dx", "dy"), 2.0))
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


def pose_of(agent, frame=1, origin=(0, 0)):
    return Pose(jnp.array(2 * (WORLD[agent] - origin)), jnp.full(1, float(frame)))


def inbox_of(*senders):
    return Sent.from_table(jnp.stack([sent.freshest(LAYOUT) for _, sent in senders]))


def fused(receiver, *senders, frame=1, fixed_rows=True):
    fusion, (tracks, known) = Fusion(LAYOUT, np.random.default_rng(0)), receiver
    poses = stack(pose_of(sent.ids[0], frame) for _, sent in senders)
    fuse = quick_jit(lambda *given: fusion(*given, fixed_rows=fixed_rows))
    return jax.device_get(fuse(tracks, known.ids, pose_of(known.ids[0]), poses, inbox_of(*senders)))


def test_fixed_rows_are_numbered_as_the_built_in_tasks_order_them():
    assert_array_equal(entity_ids(jnp.arange(4)[:, None], 9), own_row_first(4, 9))


def test_a_heard_track_lies_where_its_entity_is_from_the_receiver():
    tracks, _, taken = fused(knowing(1, {}), knowing(2, {4: (0, 0), 1: (0, 0)}))
    assert_array_equal(taken, [False, False, True, False, True, False])  # The sender, and 4
    assert_allclose(tracks.rows[taken, :2], 2 * (WORLD[[2, 4]] - WORLD[1]), atol=1e-5)


def test_tracks_of_another_frame_are_not_taken():
    assert not fused(knowing(0, {}), knowing(1, {4: (0, 0)}), frame=2)[2].any()


@pytest.mark.parametrize("common", [0, 1, 5], ids=["the sender", "the receiver", "a third"])
@pytest.mark.parametrize(("doubt", "their_frame", "joins"), [(0, 1, 1), (0.5, 1, 0), (0, 3, 0)])
def test_an_entity_that_both_are_sure_of_joins_the_lower_frame(common, doubt, their_frame, joins):
    (_, known), sender = knowing(1, {common: (2, doubt)}), knowing(0, {common: (2, doubt)})
    own, theirs = pose_of(1, 2, origin=(3, 4)), stack([pose_of(0, their_frame)])
    got = quick_jit(lambda *given: joined(LAYOUT, *given))(own, known, theirs, inbox_of(sender))
    assert_trees_close(got, pose_of(1) if joins else own, 1e-5)


def test_the_choice_is_that_of_covariance_intersection():
    doubts, weights = np.array([0.9, 0.2, 0.5]), np.random.default_rng(0).dirichlet([0.1] * 3, 999)
    least = np.sqrt(1 / (weights @ doubts**-2)).min()
    teams = [knowing(agent, {3: (5 - agent, doubt)}) for agent, doubt in enumerate(doubts)]
    assert_allclose(fused(*teams)[0].doubt[3], least, rtol=1e-3)


def test_a_sighting_that_comes_back_round_a_loop_counts_once():
    first = knowing(0, {3: (4, 0.5)})
    second, _, _ = fused(knowing(1, {}), first)
    second = second._replace(doubt=second.doubt / 2)  # Even if its bearer grows surer of it
    echo = second, Sent.of(jnp.array([0, 0, *WORLD[1]]), second, own_row_first(3, 6)[1])
    tracks, _, taken = fused(first, echo, echo)
    assert second.recency[3] == tracks.recency[3] == pytest.approx(1 / 5) and not taken[3]
    assert tracks.doubt[3] == 0.5


def test_a_later_sighting_by_a_teammate_tells_the_velocity():
    earlier = WORLD - np.outer(np.arange(len(WORLD)) == 3, [0.4, -0.8])
    tracks, _, _ = fused(knowing(0, {3: (5, 1)}, world=earlier), knowing(1, {3: (1, 0.1)}))
    assert_allclose(tracks.velocity[3, :2], 2 * np.array([0.4, -0.8]) / 4, atol=1e-5)


def test_unknown_entities_fill_blank_tracks_and_then_displace_further_ones():
    order = 3 + np.argsort(np.linalg.norm(WORLD[3:] - WORLD[0], axis=1))
    (near, next_near, third), (stale, in_sight) = order[:3], order[-2:]
    receiver = knowing(0, {stale: (3, 0.1), in_sight: (0, 0)}, [0, stale, -1, in_sight])
    sender = knowing(1, dict.fromkeys(order[:3], (0, 0)), [1, third, near, next_near])
    tracks, ids, _ = fused(receiver, sender, sender, fixed_rows=False)
    assert_array_equal(ids, [0, next_near, near, in_sight])
    assert_allclose(tracks.rows[1:, :2], 2 * (WORLD[ids[1:]] - WORLD[0]), atol=1e-5)


def test_a_message_holds_the_sender_and_its_freshest_tracks():
    ages = dict(zip(range(1, 40), np.random.default_rng(0).permutation(39), strict=True))
    _, known = knowing(0, {entity: (age, 0.1) for entity, age in ages.items()}, range(40))
    sent = Sent.from_table(known.freshest(LAYOUT))
    assert sent.ids[0] == 0
    assert set(sent.ids[1:].tolist()) == set(sorted(ages, key=ages.get)[: MOST_TRACKS - 1])
