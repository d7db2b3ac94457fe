"""Choosing the loop that plays a task: compiled or hosted."""

from ma2rl.core.settings import RunSettings
from ma2rl.envs import AnyEnv, HostEnv
from ma2rl.play.base import Source
from ma2rl.play.compiled import CompiledSource
from ma2rl.play.hosted import HostedSource


def open_source(env: AnyEnv, run: RunSettings) -> Source:
    return HostedSource(env, run) if isinstance(env, HostEnv) else CompiledSource(env)
