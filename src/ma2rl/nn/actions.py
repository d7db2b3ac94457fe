"""What an actor's scores mean in a task's action space. Each distribution takes its noise as an
argument: one Gumbel draw for each score, where zeros give the best action.
"""

import abc
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ma2rl.core.spaces import Space, masks_by_block
from ma2rl.nn.attention import MASKED_SCORE
from ma2rl.nn.distributions import legal_log_softmax

# In a code's units, in which bounds lie at -1 and 1. A score of 0 gives a deviation of 0.6.
LOG_DEVIATIONS, SPREAD_BIAS = (math.log(0.01), math.log(1.5)), 1.5
# A mean may pass its bound, so that the bound itself can be the usual action, but not run away.
MAX_BOUNDED_MEAN = 1.5
# Further out, float32 could not tell a draw from its tanh.
MAX_UNSQUASHED_MEAN, MAX_SQUASHED = 4.0, 1 - 1e-6

Scores = Float[Array, "*batch score"]
Legal = Bool[Array, "*batch action"]


class Distribution(eqx.Module):
    @abc.abstractmethod
    def best(self) -> Array: ...

    @abc.abstractmethod
    def sample(self, gumbel: Scores) -> Array: ...

    @abc.abstractmethod
    def log_probability(self, action: Array) -> Float[Array, "*batch"]: ...

    @abc.abstractmethod
    def entropy(self) -> Float[Array, "*batch"]: ...


class Categorical(Distribution):
    log_probabilities: Float[Array, "*batch option"]

    def best(self) -> Array:
        return jnp.argmax(self.log_probabilities, axis=-1)

    def sample(self, gumbel: Scores) -> Array:
        return jnp.argmax(self.log_probabilities + gumbel, axis=-1)  # The Gumbel-max trick

    def log_probability(self, action: Array) -> Float[Array, "*batch"]:
        chosen = action[..., None] == jnp.arange(self.log_probabilities.shape[-1])
        return jnp.where(chosen, self.log_probabilities, 0.0).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return -(jnp.exp(self.log_probabilities) * self.log_probabilities).sum(-1)


class Normal(Distribution):
    """A code is learned from as it was drawn. Only decoding clips it to its bounds."""

    mean: Float[Array, "*batch"]
    log_deviation: Float[Array, "*batch"]

    @staticmethod
    def of(scores: Float[Array, "*batch 2"], most_mean: float | None) -> "Normal":
        mean, (least, most) = scores[..., 0], LOG_DEVIATIONS
        if most_mean is not None:
            mean = most_mean * jnp.tanh(mean / most_mean)
        return Normal(mean, least + (most - least) * jax.nn.sigmoid(scores[..., 1] + SPREAD_BIAS))

    def best(self) -> Array:
        return self.mean

    def sample(self, gumbel: Float[Array, "*batch 2"]) -> Array:
        # Two Gumbel draws differ by a logistic one, whose quantile gives a normal one.
        logistic = gumbel[..., 0] - gumbel[..., 1]
        normal = -jnp.sign(logistic) * jax.scipy.special.ndtri(jax.nn.sigmoid(-jnp.abs(logistic)))
        return self.mean + normal * jnp.exp(self.log_deviation)

    def log_probability(self, action: Array) -> Float[Array, "*batch"]:
        standard = (action - self.mean) * jnp.exp(-self.log_deviation)
        return -0.5 * (jnp.square(standard) + math.log(2 * math.pi)) - self.log_deviation

    def entropy(self) -> Float[Array, "*batch"]:
        return self.log_deviation + 0.5 * math.log(2 * math.pi * math.e)


class Squashed(Distribution):
    """The tanh of a normal draw (Haarnoja et al. 2018, appendix C). It needs no clipping, so a
    critic's gradient always reaches it."""

    normal: Normal

    def best(self) -> Array:
        return jnp.tanh(self.normal.best())

    def sample(self, gumbel: Float[Array, "*batch 2"]) -> Array:
        return jnp.tanh(self.normal.sample(gumbel))

    def log_probability(self, action: Array) -> Float[Array, "*batch"]:
        action = jnp.clip(action, -MAX_SQUASHED, MAX_SQUASHED)
        above, below = jnp.log1p(action), jnp.log1p(-action)
        return self.normal.log_probability((above - below) / 2) - above - below

    def entropy(self) -> Float[Array, "*batch"]:
        raise NotImplementedError("It has no closed form. Estimate it from samples.")


class Product(Distribution):
    """Independent elements. Each part is a block of them, under a last batch axis."""

    parts: tuple[Distribution, ...]
    shapes: tuple[tuple[int, int], ...] = eqx.field(static=True)
    """Each part's elements, and the scores of one."""

    def best(self) -> Array:
        return _joined([part.best() for part in self.parts])

    def sample(self, gumbel: Scores) -> Array:
        draws = _by_block(gumbel, self.shapes)
        return _joined([part.sample(each) for part, each in zip(self.parts, draws, strict=True)])

    def log_probability(self, action: Array) -> Float[Array, "*batch"]:
        codes = _by_block(action, tuple((elements, 1) for elements, _ in self.shapes))
        pairs = zip(self.parts, codes, strict=True)
        return _joined([part.log_probability(code[..., 0]) for part, code in pairs]).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return _joined([part.entropy() for part in self.parts]).sum(-1)


def distribution(
    space: Space | None, scores: Scores, legal: Legal, *, squashed: bool = False
) -> Distribution:
    """Without a space, the scores are the logits of one choice."""
    if space is None:
        return Categorical(legal_log_softmax(scores, legal))
    masks = list(masks_by_block(space, legal))
    shapes = tuple((block.elements, block.scores // block.elements) for block, _ in masks)
    parts = (
        Categorical(legal_log_softmax(own, allowed))
        if block.options
        else _real(own, bounded=block.bounded, squashed=squashed)
        for (block, allowed), own in zip(masks, _by_block(scores, shapes), strict=True)
    )
    return Product(tuple(parts), shapes)


def perturbed(logits: Scores, perturbation: Scores | None) -> Scores:
    return logits if perturbation is None else logits + perturbation


def epsilon_greedy(values: Scores, legal: Legal, epsilon: Float[Array, ""]) -> Categorical:
    """The best legal action or, with the chance `epsilon`, any legal one."""
    best = jnp.argmax(jnp.where(legal, values, -jnp.inf), axis=-1)
    is_best = best[..., None] == jnp.arange(values.shape[-1])
    chances = (1 - epsilon) * is_best + epsilon / jnp.maximum(legal.sum(-1, keepdims=True), 1)
    return Categorical(jnp.where(legal & (chances > 0), jnp.log(chances), MASKED_SCORE))


def _real(scores: Float[Array, "*batch 2"], *, bounded: bool, squashed: bool) -> Distribution:
    if bounded and squashed:
        return Squashed(Normal.of(scores, MAX_UNSQUASHED_MEAN))
    return Normal.of(scores, MAX_BOUNDED_MEAN if bounded else None)


def _by_block(flat: Array, shapes: tuple[tuple[int, int], ...]) -> list[Array]:
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [
        flat[..., start : start + math.prod(shape)].reshape(*flat.shape[:-1], *shape)
        for start, shape in zip(starts, shapes, strict=False)
    ]


def _joined(parts: list[Array]) -> Array:
    return jnp.concatenate([part.astype(jnp.float32) for part in parts], axis=-1)
