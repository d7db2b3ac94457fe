"""Reading an environment whose observations are entity rows."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.core.spaces import Space, option_count
from ma2rl.core.trees import assembled
from ma2rl.core.types import Geometry, Layout, Observation, Size
from ma2rl.core.user_code import blaming
from ma2rl.envs.adapters.reader import NO_OBSERVATION, ByAgent, Reader, Shapes, as_array, family_of
from ma2rl.envs.adapters.team_actions import Agent
from ma2rl.envs.base import check_team_size
from ma2rl.envs.checker.contract import describe_breach
from ma2rl.envs.checker.layout import checked_layout

DICT_FIX = 'give each agent {"entities": [rows, features], "visible": [rows]}.'


def gives_rows(observations: ByAgent) -> bool:
    return any(isinstance(each, Mapping) and "entities" in each for each in observations.values())


class EntityReader(Reader):
    """Rows are padded to the most that there can be."""

    def __init__(self, task: str, env: Any, first: ByAgent, shapes: Shapes | None) -> None:
        """Without `shapes`, it finds them from the spaces, the metadata and the `first` answer."""
        super().__init__(task, env)
        self.shapes = shapes or self._found_shapes(task, env, first)
        targets = np.array(self.shapes.target_rows, np.int32)
        self._targets = np.tile(targets, (self.shapes.size.agents, 1))

    def read(self, agents: Sequence[Agent], observations: ByAgent, infos: ByAgent) -> Observation:
        layout, (team, rows, targets) = self.shapes.layout, self.shapes.size
        own_options = layout.own_options
        entities = np.zeros((team, rows, len(layout.features)), np.float32)
        visible, present = np.zeros((2, team, rows), bool)
        legal, alive = np.zeros((team, own_options + targets), bool), np.zeros(team, bool)
        for agent in agents:
            slot = self.slots[agent]
            alive[slot] = legal[slot] = visible[slot, 0] = present[slot, 0] = True
            if (table := self._table(agent, observations)) is None:
                continue
            given, count, each = observations[agent], len(table), "row of entities"
            seen = self.flags(agent, "visible", given.get("visible"), count, each)
            if self._fits(agent, table):
                entities[slot, :count], visible[slot, :count] = table, seen
                present[slot, :count] = True
                if "present" in given:
                    present[slot, :count] = self.flags(
                        agent, "present", given["present"], count, each
                    )
                    visible[slot] &= present[slot]
            legal[slot] = self.legal(agent, given, infos.get(agent))
            if targets:  # Padding cannot be a target.
                legal[slot, own_options:] &= present[slot, self._targets[slot]]
        present[:, 0] = True  # An agent is one of the team, whether or not it acts now.
        return assembled(
            Observation,
            entities=entities,
            visible=visible,
            present=present,
            target_rows=self._targets,
            action_mask=legal,
            alive=alive,
            state=None,
        )

    def _table(self, agent: Agent, observations: ByAgent) -> np.ndarray | None:
        """An agent's rows, or None once a breach is noted."""
        given, fix = observations.get(agent), DICT_FIX
        if given is None:
            problem, fix = NO_OBSERVATION
        elif not isinstance(given, Mapping):
            problem = f"its observation is of type {type(given).__name__}, not a dict."
        elif (table := as_array(given.get("entities"), np.float32)) is None:
            problem = "entities is missing, or is not a rectangular array of numbers."
        elif table.ndim != 2 or not table.size:
            problem = f"entities has shape {list(table.shape)}."
            fix = "make entities a table of [rows, features], with the agent itself in row 0."
        else:
            return table
        self.note(agent, problem, fix)
        return None

    def _fits(self, agent: Agent, table: np.ndarray) -> bool:
        most, width = self.shapes.size.rows, len(self.shapes.layout.features)
        if table.shape[1] != width:
            problem = f"the row width of entities is {table.shape[1]}, and was {width} at first."
            self.note(agent, problem, "give every row the same features, for all agents, always.")
        elif len(table) > most:
            fix = 'declare the most rows there can be in observation_space(agent)["entities"].'
            self.note(agent, f"entities has {len(table)} rows, and there is room for {most}.", fix)
        return table.shape[1] == width and len(table) <= most

    def _found_shapes(self, task: str, env: Any, first: ByAgent) -> Shapes:
        tables = [self._table(agent, first) for agent in env.agents]
        if not (shapes := [table.shape for table in tables if table is not None]):
            raise InputError(f"{task} gives no entity rows. {describe_breach(self.breaches[0], 0)}")
        self.breaches.clear()  # Reading will find them again.
        rows = max(*(shape[0] for shape in shapes), *(_declared_rows(env, a) for a in self.roster))

        team_actions = self.team_actions
        actions, space = (
            (option_count(team_actions.space), None)
            if team_actions.is_one_choice
            else (0, team_actions.space)
        )
        metadata = getattr(env, "metadata", None) or {}
        targets = _target_rows(task, metadata.get("target_rows"), rows, actions, space)
        if targets and len(team_actions.kinds) > 1:
            raise InputError(
                f"In {task}, agents have different action spaces, and actions on target rows. "
                "Give all agents the same space, and withhold actions with action_mask."
            )
        with blaming(task, "to describe itself in its metadata", InputError):
            layout = _layout(
                task, env, shapes[0][1], actions - len(targets), space, targeted=bool(targets)
            )
        return Shapes(layout, Size(check_team_size(len(self.roster)), rows, len(targets)), targets)


def _declared_rows(env: Any, agent: Agent) -> int:
    try:
        with warnings.catch_warnings(action="ignore"):  # PettingZoo's, for a missing space
            rows, _ = env.observation_space(agent)["entities"].shape
    except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError):
        return 0  # The space is optional: without it, the first reset shows the most rows.
    return int(rows)


def _target_rows(
    task: str, given: Any, rows: int, actions: int, space: Space | None
) -> tuple[int, ...]:
    targets = as_array(() if given is None else given, float)
    if targets is None or targets.ndim != 1 or not np.isin(targets, range(rows)).all():
        raise InputError(
            f'In {task}, metadata["target_rows"] must list rows from 0 to {rows - 1}, '
            f"not {given!r}. If rows can grow, declare the most in observation_space."
        )
    if len(targets) > actions and space is None:
        raise InputError(
            f'In {task}, metadata["target_rows"] lists {len(targets)} rows, and there are only '
            f"{actions} actions. Each target row takes one of the last actions."
        )
    return tuple(map(int, targets))


def _layout(
    task: str,
    env: Any,
    width: int,
    own_actions: int,
    space: Space | None,
    *,
    targeted: bool,
) -> Layout:
    metadata = getattr(env, "metadata", None) or {}

    def names(key: str, stem: str, count: int) -> Any:
        given = metadata.get(key, [f"{stem}_{index}" for index in range(count)])
        if len(given) != count:
            raise InputError(f'In {task}, metadata["{key}"] has {len(given)} names, not {count}.')
        return given

    geometry: Any = metadata.get("geometry")
    if isinstance(geometry, Mapping) and "offset" in geometry:
        geometry = Geometry(**geometry)
    layout = Layout(
        family=family_of(env),
        features=names("features", "feature", width),
        own_actions=() if space else names("own_actions", "action", own_actions),
        targeted=targeted,
        counted=metadata.get("counted", ()),
        geometry=geometry,
        action_space=space,
    )
    return checked_layout(task, layout)
