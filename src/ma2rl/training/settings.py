"""A run's settings: those of every run, and its algorithm's own. This module imports no JAX."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ma2rl.algorithms import BUILT_IN, REPLAYS_FOR, find_algorithm
from ma2rl.algorithms.settings import GROUPS as ALGORITHM_GROUPS
from ma2rl.algorithms.settings import (
    PAPER_PRESET,
    READ_WHEN_FLAT,
    UNREAD_WHEN_SILENT,
    UNREAD_WITH_REPLAY,
    UNREAD_WITH_TRACKS,
    TrackSettings,
    guesses_rows,
    has_hidden_layer,
    uses_tracks,
)
from ma2rl.core.fields import converted, fields_of, instance
from ma2rl.core.settings import FIELDS, LearnSettings, RunSettings
from ma2rl.learners.settings import ContrastSettings, PPOSettings, QSettings, ReplaySettings

if TYPE_CHECKING:
    from ma2rl.algorithms.base import Algorithm

GROUPS = {
    "training": RunSettings,
    "learning": LearnSettings,
    "ppo": PPOSettings,
    "ma2cl": ContrastSettings,
    "q_learning": QSettings,
    "replay": ReplaySettings,
    **ALGORITHM_GROUPS,
}
BUILT_IN_FIELDS = {
    name: each for group in GROUPS.values() for name, each in fields_of(group).items()
}
# Without tasks to play: labels bear a deeper actor and more gradient steps than rewards do.
CLONING = {"rounds": 3, "minibatches": 32}


@dataclass(frozen=True)
class Settings:
    run: RunSettings
    learn: LearnSettings
    own: Mapping[str, Any] = dataclasses.field(hash=False)
    """Of the algorithm and its learner. As plain values, they can be read without a plug-in."""
    unread: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """Those that were given, and that this run does not read."""

    @staticmethod
    def of(algorithm: "Algorithm", values: Mapping[str, Any]) -> "Settings":
        """From flat keys, with defaults for the rest."""
        values = converted(values, BUILT_IN_FIELDS | algorithm.fields)
        own = vars(instance(algorithm.settings, values)) | vars(
            instance(algorithm.objective, values)
        )
        return Settings(instance(RunSettings, values), instance(LearnSettings, values), own)

    @staticmethod
    def from_values(values: Mapping[str, Any]) -> "Settings":
        """From what a run or a study stored. It imports no plug-in."""
        if (algo := values.get("algo", RunSettings.algo)) in BUILT_IN:
            return Settings.of(find_algorithm(algo), values)
        values = precheck(values, plug_in=True)
        own = {name: value for name, value in values.items() if name not in FIELDS}
        return Settings(instance(RunSettings, values), instance(LearnSettings, values), own)

    @property
    def algorithm(self) -> "Algorithm":
        return find_algorithm(self.run.algo)

    @property
    def architecture(self) -> dict[str, Any]:
        """What a policy file stores, and a fine-tune inherits."""
        stored = (name for name, each in fields_of(self.algorithm.settings).items() if each.stored)
        return {"scale_features": self.learn.scale_features} | {n: self.own[n] for n in stored}

    @property
    def talks(self) -> bool:
        return self.run.algo in BUILT_IN and bool(self.own.get("messages"))

    @property
    def sides(self) -> dict[str, Any]:
        """What a fine-tune keeps, unless it is told otherwise."""
        return {"team": self.run.team, "reward": self.learn.reward}

    def ignored(self, given: Iterable[str]) -> tuple[str, ...]:
        """Those of the `given` settings that change nothing, whatever the task."""
        values = self.values()
        built_in, run = self.run.algo in BUILT_IN, self.run
        idle_when = {
            UNREAD_WITH_TRACKS: built_in and uses_tracks(values),
            ("neighbours",): built_in and not uses_tracks(values),
            UNREAD_WHEN_SILENT: built_in and not self.talks,
            ("inference_weight",): built_in and not guesses_rows(values),
            ("hidden_norm",): built_in and not has_hidden_layer(values),
            UNREAD_WITH_REPLAY: run.algo in REPLAYS_FOR.values(),
            ("rounds",): run.algo == "pqn-vdn" and not values["duelling"],
            ("warmup_updates",): not run.init_from,
            ("imitation", "imitation_weight"): not run.data,
            ("imitation_temperature",): not (run.data and self.learn.imitation == "weighted"),
            ("clip", "entropy_weight", "contrast_weight", "target_rate"): built_in
            and not run.tasks,
        }
        idle = {name for names, so in idle_when.items() if so for name in names}
        return tuple(n for n in given if n not in values or (n in idle and self._is_chosen(n)))

    def ignored_when_flat(self) -> tuple[str, ...]:
        """Those that were chosen, and that only entity rows give a meaning."""
        if not issubclass(own := self.algorithm.settings, TrackSettings):
            return ()
        read = (*READ_WHEN_FLAT, *self.unread, *("width",) * self.talks)
        idle = (name for name in fields_of(own) if name not in read)
        return tuple(filter(self._is_chosen, idle))

    def values(self) -> dict[str, Any]:
        return {**vars(self.run), **vars(self.learn), **self.own}

    def _is_chosen(self, name: str) -> bool:
        """A run's own config file lists every setting, so a preset's value says nothing."""
        defaults = {} if self.run.tasks else CLONING
        preset = {**(PAPER_PRESET if self.run.preset == "paper" else defaults)}
        preset |= self.algorithm.presets.get(self.run.preset, {})
        return bool(self.values()[name] != preset.get(name, BUILT_IN_FIELDS[name].default))


def precheck(values: Mapping[str, Any], *, plug_in: bool) -> dict[str, Any]:
    """As far as is known without JAX. With a `plug_in`, only it can check its own settings."""
    return (
        converted(values, FIELDS, keep_unknown=True)
        if plug_in
        else converted(values, BUILT_IN_FIELDS)
    )


def may_be_plug_in(*sources: Mapping[str, Any]) -> bool:
    """Of settings from several places, where later ones win."""
    values = {key.replace("-", "_"): value for each in sources for key, value in each.items()}
    if "algo" in values:
        return str(values["algo"]).strip() not in BUILT_IN
    return bool(values.get("init_from"))
