"""Hearing the calls that a user's own loop makes to an environment."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# Copying and pickling ask the object itself for this, so from there a listener can hide.
REDUCE = "__reduce_ex__"

Hear = Callable[[str, tuple[Any, ...], dict[str, Any], Any], None]
"""Takes a method's name, its arguments and keywords, and its answer."""


class Listener:
    """It stands in for an object's own methods: a wrapper would not be what the user calls."""

    def __init__(self, env: Any, methods: Iterable[str], hear: Hear) -> None:
        self.env, self.hear, self.busy = env, hear, False
        self.methods = [name for name in methods if callable(getattr(env, name, None))]
        if hasattr(env, "__dict__"):
            vars(env).update({name: _Method(self, name) for name in self.methods}, **{REDUCE: self})

    @staticmethod
    def of(env: Any) -> "Listener | None":
        found = getattr(env, "__dict__", {}).get(REDUCE)
        return found if isinstance(found, Listener) and found.env is env else None

    def __call__(self, protocol: int) -> Any:
        """As the environment's `__reduce_ex__`."""
        with self._detached():
            reduced = self.env.__reduce_ex__(protocol)
            if isinstance(reduced, tuple) and len(reduced) > 2 and isinstance(reduced[2], dict):
                return *reduced[:2], copy.copy(reduced[2]), *reduced[3:]
            return reduced

    def __reduce__(self) -> Any:
        """For an environment that copies its attributes by itself."""
        return getattr, (self.env, REDUCE)

    @contextlib.contextmanager
    def _detached(self) -> Iterator[None]:
        own = vars(self.env)
        attached, plain = dict(own), _own_attributes(self.env)
        own.clear()
        own.update(plain)
        try:
            yield
        finally:
            own.update(attached)


class _Method:
    def __init__(self, listener: Listener, name: str) -> None:
        self._listener, self._name, self._call = listener, name, getattr(listener.env, name)
        self.replaced = vars(listener.env).get(name)
        functools.update_wrapper(self, self._call, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        listener = self._listener
        # JaxMARL's `step` resets at every step, and mostly throws the result away.
        if listener.busy or (self._name == "reset" and _is_in_step_of(listener.env)):
            return self._call(*arguments, **keywords)
        listener.busy = True
        try:
            answer = self._call(*arguments, **keywords)
            # The user's call must not fail for our sake. It then counts as unheard.
            with contextlib.suppress(Exception):
                listener.hear(self._name, arguments, keywords, answer)
        finally:
            listener.busy = False
        return answer

    def __reduce__(self) -> Any:
        """For an environment that copies its attributes by itself."""
        return getattr, (self._listener.env, self._name)


def listen_again(env: Any) -> None:
    """After other code has put back an environment's own methods, and so removed ours."""
    if listener := Listener.of(env):
        lost = (name for name in listener.methods if name not in vars(env))
        vars(env).update({name: _Method(listener, name) for name in lost})


def unheard(env: Any) -> Any:
    """A JAX environment for our own use: itself, or if it has a listener, a copy without."""
    if Listener.of(env) is None:
        return env
    plain = object.__new__(type(env))
    vars(plain).update(_own_attributes(env))
    return plain


def _own_attributes(env: Any) -> dict[str, Any]:
    own = {name: value for name, value in vars(env).items() if name != REDUCE}
    for name, value in list(own.items()):
        if isinstance(value, _Method):
            own[name] = value.replaced
            if value.replaced is None:
                del own[name]
    return own


def _is_in_step_of(env: Any) -> bool:
    """Whether that is what called the function that asks."""
    frame = sys._getframe(2)
    return frame.f_code.co_name == "step" and frame.f_locals.get("self") is env
