"""The flags that overrule how a policy plays."""

from dataclasses import dataclass

from ma2rl.core.errors import InputError


@dataclass(frozen=True)
class ModeFlags:
    """Without either, a policy plays in the way that scored better at its run's end."""

    greedy: bool = False
    """Take the likeliest actions."""
    sample: bool = False
    """Sample actions and latents, as in training."""

    def samples(self) -> bool | None:
        if self.greedy and self.sample:
            raise InputError("Give --greedy or --sample, not both.")
        return self.sample if self.greedy or self.sample else None
