"""What the tests of the two families on Jumanji share."""

import jax
import numpy as np

from ma2rl.backend import runtime
from ma2rl.backend.keys import Stream, as_key, key_data


def random_play(env, episodes, steps, weights=None):
    """States, observations, actions, next states and outcomes, under the axes `episode time`.

    An episode goes on past its end. `weights` favour some of the legal actions.
    """

    def step(state, key):
        seen = env.observe(key, state)
        logits = jax.numpy.log(seen.action_mask * (1 if weights is None else np.array(weights)))
        actions = jax.random.categorical(key, logits)
        successor, outcome = env.step(key, state, actions)
        return successor, (state, seen, actions, successor, outcome)

    def episode(key):
        return jax.lax.scan(step, env.reset(key), jax.random.split(key, steps))[1]

    keys = key_data(0, Stream.TRAINING, count=episodes)
    return jax.device_get(runtime.jit(lambda keys: jax.vmap(episode)(as_key(keys)))(keys))


def named(env, entities):
    """A table's columns, by name."""
    return dict(zip(env.layout.features, np.moveaxis(entities, -1, 0), strict=True))


def assert_no_leak(original, seen):
    """Agents whose original observations are equal must get equal views, whatever the state."""
    view = seen.masked()
    given = [view.entities, view.visible, view.present, seen.action_mask]
    cases = seen.alive.size

    def joined(arrays):
        return np.hstack([np.reshape(each, (cases, -1)) for each in arrays]) + 0.0

    theirs = joined([original.agents_view, original.action_mask])
    kinds = len(np.unique(theirs, axis=0))
    assert len(np.unique(np.hstack([theirs, joined(given)]), axis=0)) == kinds
    # Among those that look alike, many differ in what is hidden.
    assert len(np.unique(np.hstack([theirs, joined([seen.entities])]), axis=0)) > kinds + 100
