"""MA2RL's default actor: infer the hidden entities, choose a skill, and attend to all entities.

Equations are those of the paper (arXiv 2502.17046). It draws every hidden entity from one Gaussian
(eq. 2 to 6), which cannot say which entity is where. Here each has a track of its own, kept by the
filter in `tracks.py`. `ma2rl_paper.py` has the network as published.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ma2rl.algorithms.association import reordered, truth_by_track
from ma2rl.algorithms.parts import (
    ACTION_GAIN,
    FurtherRound,
    HiddenLayer,
    RowEmbedding,
    further_rounds,
    log_counts,
    own_action_gain,
)
from ma2rl.algorithms.settings import SkillSettings
from ma2rl.algorithms.tables import Row, has_position, is_own
from ma2rl.algorithms.tracks import Beliefs, Tracker, Tracks, age_of, doubt_of, existence_of
from ma2rl.core.network import Belief, BeliefNetwork, Choice, Losses, Output
from ma2rl.core.types import Layout, View
from ma2rl.nn import GRU, Linear, Rng, attend, gumbel_softmax
from ma2rl.nn.attention import of_rows

# Which loss trains the tracker. The ablations have the policy's, or no tracker at all.
TrackerLoss = Literal["inference", "policy", None]


class Memory(NamedTuple):
    state: Float[Array, " memory"]
    """The GRU's."""
    own: Row
    """The agent's own row, at the last step."""
    action: Float[Array, " action"]
    """The last, one-hot. It is empty where the agent is told its position."""
    tracks: Tracks | None
    ids: Float[Array, " row"] | None
    """Each track's id, less its row, so that zeros are rows that keep their order."""


class Prior(NamedTuple):
    """In the order of the last step's rows."""

    tracks: Tracks
    ids: Int[Array, " row"]


class Percept(NamedTuple):
    view: View
    own: Float[Array, " width"]
    gru_input: Float[Array, " input"]


class Recalled(NamedTuple):
    past: Float[Array, " past"]
    """The GRU's state, and the last action."""
    beliefs: Beliefs | None
    """Only where the policy's loss trains the tracker."""


class ActionDecoder(eqx.Module):
    """Eq. 9 to 12. Only the own row and the skill are queries, so the cost is linear in rows."""

    own_query: Linear
    skill_query: Linear
    hidden: HiddenLayer
    further_rounds: tuple[FurtherRound, ...]
    own_logits: Linear
    target_query: Linear | None
    counted: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        layout: Layout,
        settings: SkillSettings,
        rng: Rng,
        *,
        past: int = 0,
        quiet: bool = False,
    ) -> None:
        """If `quiet`, its first scores are near zero."""
        width, heads, hidden = settings.width, settings.heads, settings.hidden
        self.counted = layout.columns(layout.counted)
        gain = settings.hidden_gain
        self.own_query = Linear(width, heads * width, rng=rng, gain=gain)
        self.skill_query = Linear(settings.skills, width, rng=rng, gain=gain)
        inputs = (heads + 2) * width + len(self.counted) + past
        self.hidden = HiddenLayer(inputs, settings, rng)
        self.further_rounds = further_rounds(settings, rng)
        gain = ACTION_GAIN if quiet else own_action_gain(settings)
        self.own_logits = Linear(hidden, layout.own_scores, rng=rng, gain=gain)
        self.target_query = (
            Linear(hidden, width, rng=rng, gain=ACTION_GAIN) if layout.targeted else None
        )

    def __call__(
        self,
        view: View,
        own: Float[Array, " width"],
        rows: Float[Array, "row width"],
        mask: Bool[Array, " row"],
        skill: Float[Array, " skill"] | None,
        past: Float[Array, " past"] | None = None,
        log_prior: Float[Array, " row"] | None = None,
    ) -> tuple[Float[Array, " action"], Float[Array, " row"]]:
        """The logits, and the attention on each row."""
        # Eq. 9 for the own row, and eq. 10 and 11 as one more head.
        skill = jnp.ones(1) if skill is None else skill
        queries = jnp.concatenate([self.own_query(own), self.skill_query(skill)])
        pooled, weights = attend(queries.reshape(-1, len(own)), rows, mask, log_prior)
        # Eq. 12, with a hidden layer. A dot product lets the skill choose among targets.
        summary = [own, pooled.ravel(), log_counts(view, self.counted)]
        hidden = self.hidden(jnp.concatenate(summary if past is None else [*summary, past]))
        for further_round in self.further_rounds:
            hidden = further_round(hidden, rows, mask, log_prior)
        logits = self.own_logits(hidden)
        if self.target_query is not None:
            row_logits = rows @ self.target_query(hidden)
            logits = jnp.concatenate([logits, of_rows(row_logits, view.target_rows)])
        return logits, weights.mean(0)


class MA2RL(BeliefNetwork):
    embed: RowEmbedding
    tracker: Tracker | None
    embed_cues: Linear | None
    """None in the ablations that attend to the visible rows alone."""
    gru_query: Linear | None
    gru: GRU
    skill_head: Linear | None
    """None for the learners with a replay buffer. Its one skill is then a constant."""
    action_decoder: ActionDecoder
    tracker_loss: TrackerLoss = eqx.field(static=True)
    actions: int = eqx.field(static=True)

    def __init__(
        self,
        layout: Layout,
        settings: SkillSettings,
        rng: Rng,
        *,
        tracker_loss: TrackerLoss = "inference",
        fills: bool = True,
        skilled: bool = True,
        heard: int = 0,
    ) -> None:
        """`heard` is how many numbers messages add to what it recalls."""
        features, width, memory = len(layout.features), settings.width, settings.memory
        # With offsets and no position, only its last action tells an agent how it has moved.
        reckons = layout.geometry and not has_position(layout) and not layout.action_space
        self.tracker_loss, self.actions = tracker_loss, layout.own_scores if reckons else 0
        past = memory + self.actions + heard
        self.embed = RowEmbedding(features, width, rng=rng)
        self.tracker = Tracker(layout, self.actions, width, rng) if tracker_loss else None
        self.embed_cues = Linear(features + 4, width, rng=rng, gain=0.5) if fills else None
        # A GRU that reads other rows carries over worse to other sizes, so only one that must does.
        self.gru_query = None if fills else Linear(width, width, rng=rng)
        self.gru = GRU(width * (1 if fills else 2) + self.actions, memory, rng=rng)
        inputs = past + features * bool(tracker_loss)
        gain, settings = settings.hidden_gain, settings if skilled else replace(settings, skills=1)
        self.skill_head = Linear(inputs, settings.skills, rng=rng, gain=gain) if skilled else None
        self.action_decoder = ActionDecoder(layout, settings, rng, past=past, quiet=not skilled)

    def blank_memory(self, rows: int) -> Memory:
        features = len(self.embed.layer.weight)
        tracks = None if self.tracker is None else Tracks.blank(rows, features)
        state, own, action = map(jnp.zeros, (self.gru.width, features, self.actions))
        return Memory(state, own, action, tracks, None if tracks is None else jnp.zeros(rows))

    def blank_noise(self, rows: int) -> Choice | None:
        return None if self.skill_head is None else Choice.among(len(self.skill_head.bias))

    @property
    def filter_weights(self) -> Tracker | None:
        return self.tracker if self.tracker_loss == "inference" else None

    def filter(self, view: View, memory: Memory) -> tuple[Belief, Memory]:
        if self.filter_weights is None:
            return Belief(None, None), memory
        return self._tracked(view, memory)

    def filter_losses(self, prior: Prior, truth: View) -> Losses:
        assert self.tracker is not None
        truth = truth if truth.ids is None else truth_by_track(*prior, truth)
        return self.tracker.losses(prior.tracks, truth)

    def perceive(self, view: View, noise: Choice) -> Percept:
        own = self.embed(view.entities[0])
        if self.gru_query is None:
            return Percept(view, own, own)
        others = view.visible & ~is_own(view.visible.shape[0])
        (company,), _ = attend(self.gru_query(own)[None], self.embed(view.entities), others)
        return Percept(view, own, jnp.concatenate([own, company]))

    def remember(self, percept: Percept, memory: Memory, noise: Choice) -> tuple[Recalled, Memory]:
        beliefs = None
        if self.tracker_loss == "policy":
            (_, beliefs), memory = self._tracked(percept.view, memory)
        gru_input = self.gru.project(jnp.concatenate([percept.gru_input, memory.action]))
        state = self.gru.step(gru_input, memory.state)
        recalled = Recalled(jnp.concatenate([state, memory.action]), beliefs)
        return recalled, memory._replace(state=state, action=jnp.zeros_like(memory.action))

    def decide(self, view: View, percept: Percept, recalled: Recalled, noise: Choice) -> Output:
        past, beliefs = recalled.past, recalled.beliefs if view.belief is None else view.belief
        present, visible, skill, replayed = view.present, view.visible, None, None
        if beliefs is not None and view.ids is not None:  # Tracks have moved between rows.
            present, visible = present | (age_of(beliefs) < 1), age_of(beliefs) == 0
        if self.skill_head is not None:
            summary, features = [past], view.entities.shape[-1]
            if beliefs is not None:
                summary.append(_hidden_mean(beliefs, present & ~visible)[:features])
            skill = gumbel_softmax(self.skill_head(jnp.concatenate(summary)), noise)  # Eq. 7
            replayed = Choice(noise.gumbel, skill)

        if beliefs is None or self.embed_cues is None:
            rows = self.embed(view.entities)
            logits, attention = self.action_decoder(
                view, percept.own, rows, view.visible, skill, past
            )
            return Output(logits, skill, attention, noise=replayed)

        # Eq. 8: a hidden row is read as a visible one is, with cues that tell the two apart.
        embed, cues, existence = self.embed.layer, self.embed_cues, existence_of(beliefs)
        weight = jnp.concatenate([embed.weight, cues.weight])
        rows = jax.nn.relu(beliefs @ weight + (embed.bias + cues.bias))
        logits, attention = self.action_decoder(
            view, percept.own, rows, present, skill, past, jnp.log(existence)
        )
        inferred = beliefs[:, : len(embed.weight)]
        output = Output(logits, skill, attention, inferred, view.ids is None, replayed)
        if self.tracker_loss != "inference":  # Nothing has given these their meaning.
            return output
        return replace(output, doubt=doubt_of(beliefs), existence=existence)

    def after_action(self, memory: Memory, action: Array) -> Memory:
        if not self.actions:
            return memory
        return memory._replace(action=(jnp.arange(self.actions) == action).astype(float))

    def statistics(self, noise: Choice) -> dict[str, Array]:
        return {} if self.skill_head is None else {"skill_use": noise.chosen}

    def _tracked(self, view: View, memory: Memory) -> tuple[Belief, Memory]:
        assert self.tracker is not None and memory.tracks is not None and memory.ids is not None
        rows = jnp.arange(view.visible.shape[0])
        predicted = self.tracker.predicted(memory.tracks, view, memory.own, memory.action)
        prior = Prior(predicted, memory.ids.astype(int) + rows)
        if view.ids is not None:
            predicted, ids, displaced = reordered(self.tracker.layout, *prior, view)
            present = view.present | (predicted.recency[:, 0] > 0)
            view = replace(view, visible=view.visible & ~displaced, present=present)
            memory = memory._replace(ids=(ids - rows).astype(float))
        tracks = predicted.corrected(view)
        memory = memory._replace(own=view.entities[0], tracks=tracks.of_others())
        return Belief(prior, tracks.beliefs), memory


def _hidden_mean(beliefs: Beliefs, hidden: Bool[Array, " row"]) -> Float[Array, " column"]:
    """In place of eq. 4's Gaussian: the typical hidden entity, of those believed to exist."""
    weights = jnp.where(hidden, existence_of(beliefs), 0.0)
    return weights @ beliefs / jnp.maximum(weights.sum(), 1)
