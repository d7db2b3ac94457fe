import jax

from ma2rl import runtime

# Two devices on any machine, so that the sharded path is always tested.
jax.config.update("jax_num_cpu_devices", 2)
runtime.prepare()
