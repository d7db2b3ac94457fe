"""`vmas:SCENARIO`: a batch of VMAS's worlds."""

from typing import Any

from ma2rl.core.errors import import_extra, unknown
from ma2rl.core.fields import parse_count
from ma2rl.envs.adapters.batches.base import MAX_COPIES
from ma2rl.envs.base import Family


def _make(name: str, /, num_envs: int = 256, max_steps: int = 100, **options: Any) -> Any:
    """VMAS has no time limit of its own. This one is BenchMARL's usual one."""
    copies = parse_count("num_envs", num_envs, low=1, high=MAX_COPIES)
    vmas = import_extra("vmas", extra="vmas", needed_for="A vmas: task")
    options.pop("render_mode", None)  # Its `render` takes the mode.
    if name == "make_env":  # As for any module:factory
        name = options.pop("scenario", "")
    if name not in (known := [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]):
        raise unknown("VMAS scenario", name, known)
    return vmas.make_env(name, copies, max_steps=max_steps, **options)


FAMILY = Family(
    "vmas",
    _make,
    examples={"vmas:navigation,n_agents=4": "a VMAS scenario, as a batch (needs the vmas extra)"},
    foreign="hosted",
)
