"""Everything that can be wrong with a run's tasks and sizes, found before anything is written."""

from dataclasses import dataclass, replace

from ma2rl.algorithms import BUILT_IN
from ma2rl.algorithms.shapes import check_shapes
from ma2rl.core.errors import InputError
from ma2rl.core.network import ActorCritic
from ma2rl.core.settings import RewardMode, instance
from ma2rl.envs import AnyEnv
from ma2rl.objectives.base import Recipe
from ma2rl.store import Blueprint, Policy
from ma2rl.training.limits import check_memory, check_memory_to_play
from ma2rl.training.opponents import EnvMaker
from ma2rl.training.settings import Settings
from ma2rl.training.tensorboard import import_tensorboard


@dataclass(frozen=True)
class Job:
    """Settings, tasks and a blueprint that are known to fit together."""

    settings: Settings
    envs: dict[str, AnyEnv]
    eval_envs: dict[str, AnyEnv]
    blueprint: Blueprint
    shapes: ActorCritic
    """Networks of the right shapes, whose values mean nothing."""

    @staticmethod
    def checked(settings: Settings, make_env: EnvMaker, blueprint: Blueprint | None) -> "Job":
        """`blueprint` is that of the policy to go on from, if there is one."""
        run = settings.run
        if run.tensorboard:
            import_tensorboard()
        envs = {task: make_env(task) for task in dict.fromkeys((*run.tasks, *run.eval_tasks))}
        first = envs[run.tasks[0]]
        for task, env in envs.items():
            if env.layout.family != first.layout.family:
                raise InputError(
                    f"{run.tasks[0]} and {task} are of different families. Their rows and "
                    "actions differ, so one policy cannot play both."
                )
        blueprint = blueprint or Blueprint.of(
            settings.algorithm, settings.values(), first.layout, first.size
        )
        for task, env in envs.items():
            blueprint.check_fits(task, env.layout, env.size)
            if task in run.tasks and env.layout.state_size != blueprint.layout.state_size:
                raise InputError(
                    f"{task} has a global state of {env.layout.state_size:,} numbers, and the "
                    f"policy's critic reads {blueprint.layout.state_size:,}."
                )
            if settings.learn.reward == "own" and task in run.tasks and not env.rewards_by_agent:
                raise InputError(
                    f"reward = own needs a reward for each agent, and {task} has one for the team."
                )
        shapes = blueprint.build_within()
        if blueprint.algo not in BUILT_IN:
            for size in {env.size for env in envs.values()}:
                check_shapes(blueprint.algo, shapes, blueprint.layout, size)
        trained = {task: envs[task] for task in run.tasks}
        if run.self_play:  # Training replaces these weights. Evaluation keeps the default opponent.
            stand_in = Policy(blueprint, shapes, blueprint.scaling())
            trained = {task: make_env(task, itself=stand_in) for task in run.tasks}
        return Job(
            settings,
            trained,
            {task: envs[task] for task in run.eval_tasks},
            blueprint,
            shapes,
        )

    @property
    def reward(self) -> RewardMode:
        chosen = self.settings.learn.reward
        return next(iter(self.envs.values())).adaptation.reward if chosen == "auto" else chosen

    @property
    def recipe(self) -> Recipe:
        algorithm, own = self.blueprint.algorithm, self.settings.own
        model, space = instance(algorithm.settings, own), self.blueprint.layout.action_space
        further = algorithm.loss_weights(model), algorithm.loss_steps(model)
        learn = replace(self.settings.learn, reward=self.reward)
        return Recipe(learn, instance(algorithm.objective, own), space, *further)

    def check_memory(self, seeds: int = 1) -> None:
        sizes = [env.size for env in self.envs.values()]
        features = len(self.blueprint.layout.features)
        check_memory(self.settings, self.shapes, sizes, self.blueprint.layout, seeds)
        for task, env in self.eval_envs.items():
            check_memory_to_play(task, self.shapes.actor, env.size, features)
