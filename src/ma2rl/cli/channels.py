"""The flags that change the channel of a policy that talks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import tyro

if TYPE_CHECKING:
    from ma2rl.training.scoring import PolicySource


@dataclass(frozen=True)
class ChannelFlags:
    """For a policy that talks. Without them, its messages travel as they did in training."""

    message_range: Annotated[str | None, tyro.conf.arg(metavar="X")] = None
    """How far a message reaches; 0 for any distance."""
    message_loss: Annotated[str | None, tyro.conf.arg(metavar="X")] = None
    """The chance that an agent misses a message."""

    def applied(self, source: str) -> "PolicySource":
        from ma2rl.core.errors import InputError
        from ma2rl.store import Policy
        from ma2rl.training.scoring import loaded

        given: Any = vars(self)
        if set(given.values()) == {None}:
            return source
        if not isinstance(policy := loaded(source), Policy):
            raise InputError(f"{source} is a script, and sends no messages.")
        return policy.with_channel(**given)
