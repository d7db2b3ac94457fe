"""`ma2rl` and its three ablations, and which network each has under which settings."""

from ma2rl.algorithms.base import Algorithm
from ma2rl.algorithms.critics import shared_critic
from ma2rl.algorithms.flat import FlatActor
from ma2rl.algorithms.ma2rl import MA2RL, TrackerLoss
from ma2rl.algorithms.ma2rl_paper import Filling, PaperMA2RL
from ma2rl.algorithms.parts import vae_steps, vae_weights
from ma2rl.algorithms.settings import (
    BeliefSettings,
    MA2RLSettings,
    ReconstructionSettings,
    TrackSettings,
    VAESettings,
    uses_tracks,
)
from ma2rl.algorithms.talking import heard_width, with_messages
from ma2rl.core.network import ActorCritic, Network
from ma2rl.core.types import Layout, Size
from ma2rl.nn import Rng


def _loss_weights(settings: ReconstructionSettings) -> dict[str, float]:
    weights = vae_weights(settings) | {"reconstruction": settings.reconstruction_weight}
    # An ablation has no such setting.
    inference = getattr(settings, "inference_weight", MA2RLSettings.inference_weight)
    return weights | dict.fromkeys(("inference", "doubt", "existence"), inference)


def _loss_steps(settings: ReconstructionSettings) -> int | None:
    return None if uses_tracks(vars(settings)) else vae_steps(settings)


def _variant(
    name: str, filling: Filling, tracker_loss: TrackerLoss, own_settings: type[TrackSettings]
) -> Algorithm:
    autoencoding = issubclass(own_settings, VAESettings)

    def build(layout: Layout, size: Size, settings: TrackSettings, rng: Rng) -> ActorCritic:
        critic = shared_critic(layout, settings, rng)
        actor: Network
        heard = heard_width(settings)
        if layout.flat:
            actor = FlatActor(layout, settings, rng, heard)
        elif not uses_tracks(vars(settings)):
            actor = PaperMA2RL(layout, settings, rng, filling=filling, autoencoding=autoencoding)
        elif isinstance(settings, BeliefSettings) and not settings.beliefs:
            actor = MA2RL(layout, settings, rng, tracker_loss=None, fills=False, heard=heard)
        else:
            fills = filling != "none"
            actor = MA2RL(
                layout, settings, rng, tracker_loss=tracker_loss, fills=fills, heard=heard
            )
        return ActorCritic(with_messages(actor, layout, settings, rng), critic)

    if not autoencoding:
        return Algorithm(name, build, settings=own_settings)
    return Algorithm(
        name, build, settings=own_settings, loss_weights=_loss_weights, loss_steps=_loss_steps
    )


ALGORITHMS = (
    _variant("ma2rl", "reused", "inference", MA2RLSettings),
    _variant("ma2rl-no-de", "none", "inference", ReconstructionSettings),
    _variant("ma2rl-no-re", "separate", "policy", BeliefSettings),
    _variant("ma2rl-no-mae", "none", None, TrackSettings),
)
