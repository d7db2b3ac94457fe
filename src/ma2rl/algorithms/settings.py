"""The built-in algorithms' own settings. This module imports no JAX, so `--help` is quick."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

from ma2rl.core.fields import setting


@dataclass(frozen=True)
class LayerSettings:
    """The layers of every built-in algorithm."""

    layers: Literal["compact", "published"] = setting(
        "compact", "Our layers, or those that the algorithm's paper describes."
    )
    width: int = setting(32, "Width of a row's embedding and of each head.", low=1, high=1024)
    heads: int = setting(4, "Attention heads.", low=1, high=32)
    hidden: int = setting(64, "Width of hidden layers.", low=1, high=4096)
    rounds: int = setting(
        1, "Rounds of attention in the shared critic and in MA2RL's compact actor.", low=1, high=8
    )
    hidden_gain: float = setting(1.0, "Scale of hidden layers' initial weights.", high=10)
    hidden_norm: bool = setting(True, "Normalise a compact actor's last hidden layer.")


@dataclass(frozen=True)
class RecurrentSettings(LayerSettings):
    """For mappo, ma2cl, dt2gs, and ma2rl with its ablations."""

    memory: int = setting(16, "Width of the GRU.", low=1, high=2048)


@dataclass(frozen=True)
class SkillSettings(RecurrentSettings):
    """For dt2gs, and ma2rl with its ablations."""

    latent: int = setting(8, "Width of the autoencoders' Gaussians.", low=1, high=1024)
    skills: int = setting(4, "Number of skills, or of DT2GS's subtasks.", low=1, high=256)


@dataclass(frozen=True)
class VAESettings(SkillSettings):
    """For dt2gs and, without tracks, ma2rl, ma2rl-no-de and ma2rl-no-re."""

    vae_weight: float = setting(0.01, "Weight of each VAE's loss (eq. 2).", stored=False)
    kl_weight: float = setting(
        1e-5, "Weight of the VAEs' KL divergence from a unit Gaussian.", stored=False
    )
    autoencoder_steps: int = setting(
        1, "Steps of each chunk that get the autoencoder losses.", low=1, stored=False
    )


@dataclass(frozen=True)
class TrackSettings(SkillSettings):
    """For ma2rl and its ablations."""

    tracks: bool = setting(
        True, "Let the compact layers track each row, in place of the paper's autoencoders."
    )
    neighbours: int = setting(
        32, "With tracks and a geometry: the most rows that an agent reads; 0 for all.", high=4096
    )


@dataclass(frozen=True)
class ReconstructionSettings(TrackSettings, VAESettings):
    """For ma2rl, ma2rl-no-de and ma2rl-no-re, without tracks."""

    reconstruction_weight: float = setting(
        0.01, "Weight of the reconstruction loss (eq. 6).", stored=False
    )


@dataclass(frozen=True)
class BeliefSettings(ReconstructionSettings):
    """For ma2rl and ma2rl-no-re."""

    beliefs: bool = setting(True, "Let the compact layers remember entities by their rows.")


@dataclass(frozen=True)
class MessageSettings(BeliefSettings):
    """For ma2rl, qmix and masac."""

    messages: bool = setting(False, "Let agents send each other a message at every step.")
    message_range: float = setting(
        0.0, "How far a message reaches, in the units of the task's positions; 0 for any distance."
    )
    message_loss: float = setting(0.0, "The chance that an agent misses a message.", high=1)
    message_tracks: bool = setting(
        True, "With a geometry: send tracks, and not only a learned message."
    )


@dataclass(frozen=True)
class MA2RLSettings(MessageSettings):
    """For ma2rl."""

    inference_weight: float = setting(
        0.01, "Weight of the losses that teach it to guess hidden rows.", stored=False
    )


@dataclass(frozen=True)
class UPDeTSettings(LayerSettings):
    """For updet."""

    memory_token: bool = setting(False, "Give UPDeT the memory token of its original paper.")


@dataclass(frozen=True)
class MaskMASettings(LayerSettings):
    """For maskma."""

    context: int = setting(5, "Steps whose rows its transformer reads.", low=1, high=32)
    blocks: int = setting(2, "Transformer blocks.", low=1, high=12)


@dataclass(frozen=True)
class PQNSettings(LayerSettings):
    """For pqn-vdn."""

    duelling: bool = setting(True, "Add a central critic's value of the state to the utilities.")


def uses_tracks(values: Mapping[str, Any]) -> bool:
    """Whether a built-in algorithm with these settings acts through `ma2rl.py`."""
    return bool(values.get("tracks")) and values["layers"] == "compact"


def guesses_rows(values: Mapping[str, Any]) -> bool:
    """Whether it keeps a guess for each row, which `inference_weight` trains."""
    return bool(values.get("beliefs")) and values["layers"] == "compact"


def talks(settings: object) -> TypeGuard[MessageSettings]:
    return isinstance(settings, MessageSettings) and settings.messages


def has_hidden_layer(values: Mapping[str, Any]) -> bool:
    """Whether its actor ends in the layer that `hidden_norm` is about."""
    algo = values["algo"]
    return algo == "maskma" or (values["layers"] == "compact" and algo not in ("mappo", "ma2cl"))


# All that MA2RL reads on a flat view.
READ_WHEN_FLAT = ("hidden", "hidden_gain", "memory", "messages", "message_range", "message_loss")

# A policy stores these, but no weight depends on them. So a fine-tune may change them.
FREE_OF_WEIGHTS = ("neighbours", "message_range", "message_loss")

UNREAD_WHEN_SILENT = ("message_range", "message_loss", "message_tracks")

# Only the paper's autoencoders read these.
UNREAD_WITH_TRACKS = (
    *("latent", "vae_weight", "kl_weight"),
    *("reconstruction_weight", "autoencoder_steps"),
)

UNREAD_WITH_REPLAY = ("skills",)

# By their titles in the help.
GROUPS = {
    "network": LayerSettings,
    "recurrent": RecurrentSettings,
    "skill": SkillSettings,
    "autoencoder": VAESettings,
    "ma2rl_memory": TrackSettings,
    "ma2rl_reconstruction": ReconstructionSettings,
    "ma2rl_belief": BeliefSettings,
    "messages": MessageSettings,
    "ma2rl_inference": MA2RLSettings,
    "updet": UPDeTSettings,
    "maskma": MaskMASettings,
    "pqn": PQNSettings,
}

PAPER_PRESET: Mapping[str, Any] = {
    "layers": "published",
    "hidden_norm": False,
    "beliefs": False,
    "tracks": False,
    "neighbours": 0,
    "scale_features": False,
    "agent_ids": False,
    # Table I
    "width": 64,
    "heads": 3,
    "hidden": 64,
    "latent": 8,
    "memory": 8,
    "skills": 4,
    "hidden_gain": 0.01,
    # Table II
    "envs": 24,
    "minibatches": 8,
    "learning_rate": 5e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip": 0.2,
    # Where the paper is silent: the values of MAPPO and DT2GS, on whose code it builds.
    "truncation": "bootstrap",
    "centre_rewards": False,
    "credit": "team",
    "stagger": False,
    "breakout": False,
    "horizon": 400,
    "chunk": 10,
    "epochs": 5,
    "final_rate": 0.0,
    "warmup_updates": 0,
    "max_gradient_norm": 10.0,
    "clip_value": True,
    "value_decay": 0.9996,  # 0.99999 for each of an update's 40 minibatches
    "entropy_weight": 0.01,
    "vae_weight": 1.0,
    "kl_weight": 0.0,
    "reconstruction_weight": 1.0,
    "autoencoder_steps": 10,
}
