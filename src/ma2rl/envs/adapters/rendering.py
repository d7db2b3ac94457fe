"""Getting a picture from another library's own `render()`."""

import contextlib
import inspect
import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.core.user_code import printing_to
from ma2rl.envs.adapters.wrapper import layers

RGB = "rgb_array"


def made_to_render(factory: Callable[..., Any]) -> Any:
    """A factory that takes no `render_mode` makes an environment that is then told of it."""
    with contextlib.suppress(AssertionError, InputError, TypeError, ValueError):
        return factory(render_mode=RGB)
    made = factory()
    for layer in layers(made):
        own = getattr(layer, "__dict__", {})
        if "render_mode" in own or getattr(type(layer), "render_mode", RGB) is None:
            own["render_mode"] = RGB if _draws(layer) else own.get("render_mode")
    return made


def own_picture(env: Any, *state: Any) -> Any:
    """What it returns, or else prints, or else draws with Matplotlib. None if it does none."""
    if not callable(render := getattr(env, "render", None)):
        return None
    # As in the old Gym, which takes only the modes that it lists
    takes_mode = "mode" in inspect.signature(render).parameters and _draws(env)
    with printing_to(printed := io.StringIO()), contextlib.suppress(NotImplementedError):
        if (picture := render(*state, **{"mode": RGB} if takes_mode else {})) is not None:
            return picture
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    if printed.getvalue().strip() or not (pyplot and pyplot.get_fignums()):
        return printed.getvalue().strip("\n") or None
    (canvas := pyplot.gcf().canvas).draw()
    return np.array(canvas.buffer_rgba())


def _draws(env: Any) -> bool:
    return RGB in ((getattr(env, "metadata", None) or {}).get("render_modes") or [RGB])
