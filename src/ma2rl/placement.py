"""Data parallelism: one program runs several seeds, with environments split over devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ma2rl import runtime
from ma2rl.trees import take

ENV_AXIS = "env"
SHARED = PartitionSpec()
BY_ENV = PartitionSpec(ENV_AXIS)
BY_TIME_AND_ENV = PartitionSpec(None, ENV_AXIS)


@dataclass(frozen=True)
class Placement:
    devices: int
    seeds: int

    def program(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """Jit `function`, which is written for one seed and one device's environments.

        Its arguments and results gain a leading seed axis. `inputs` and `outputs` say how each
        is split, with the constants above.
        """
        mesh = Mesh(np.array(jax.local_devices()[: self.devices]), (ENV_AXIS,))
        one_seed = jax.shard_map(
            function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

        def all_seeds(*arguments: Any) -> Any:
            if self.seeds > 1:
                return jax.vmap(one_seed)(*arguments)
            # Mapping over one seed would turn every plain matrix product into a batched one.
            return take(one_seed(*jax.tree.map(lambda leaf: leaf.squeeze(0), arguments)), None)

        def shardings(specs: Any) -> Any:
            return jax.tree.map(lambda spec: NamedSharding(mesh, PartitionSpec(None, *spec)), specs)

        return runtime.jit(
            all_seeds, in_shardings=shardings(inputs), out_shardings=shardings(outputs)
        )


def mean_over_devices(values: Any) -> Any:
    return jax.lax.pmean(values, ENV_AXIS)
