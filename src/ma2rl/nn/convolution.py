"""A small convolutional encoder for pictures and grids."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from ma2rl.core.images import Image
from ma2rl.nn.layers import Linear, Rng, standardised

CHANNELS = 16
# A picture is first cut into at most this many patches each way, as in ConvNeXt (Liu et al. 2022).
MOST_PATCHES = 16
# Along a longer side, the 3 x 3 convolution has a stride of 2.
DENSE_SIDE = 8

Pair = tuple[int, ...]
Map = Float[Array, "height width channel"]


class Convolution(eqx.Module):
    """Zeros fill up the last windows, so that no pixel is left out.

    It is a matrix product (im2col): in a loop on a CPU, the gradient of XLA's own takes 6 to 10
    times as long.
    """

    layer: Linear
    window: Pair = eqx.field(static=True)
    strides: Pair = eqx.field(static=True)

    def __init__(self, channels: int, window: Pair, strides: Pair, *, rng: Rng) -> None:
        self.window, self.strides = window, strides
        self.layer = Linear(math.prod(window) * channels, CHANNELS, rng=rng, gain=math.sqrt(2))

    def sides_after(self, sides: Pair) -> Pair:
        axes = zip(sides, self.window, self.strides, strict=True)
        return tuple(1 + math.ceil(max(side - size, 0) / stride) for side, size, stride in axes)

    def __call__(self, x: Map) -> Map:
        after = self.sides_after(x.shape[:2])
        spans = [
            (count - 1) * stride + 1 for count, stride in zip(after, self.strides, strict=True)
        ]
        sides = zip(spans, self.window, x.shape[:2], strict=True)
        padding = [(0, span + size - 1 - side, 0) for span, size, side in sides]
        x = jax.lax.pad(x, 0.0, [*padding, (0, 0, 0)])
        if self.window == self.strides:
            patches = x.reshape(after[0], self.window[0], after[1], -1).swapaxes(1, 2)
            return self.layer(patches.reshape(*after, -1))
        shifted = [
            jax.lax.slice(
                x, (i, j, 0), (i + spans[0], j + spans[1], x.shape[2]), (*self.strides, 1)
            )
            for i, j in itertools.product(*map(range, self.window))
        ]
        return self.layer(jnp.concatenate(shifted, -1))


class ImageEncoder(eqx.Module):
    """A convolution over patches if the image is large, a 3 x 3 convolution, and a linear layer."""

    convolutions: tuple[Convolution, ...]
    output: Linear
    plane: tuple[int, int] = eqx.field(static=True)

    def __init__(self, image: Image, outputs: int, *, rng: Rng) -> None:
        self.plane, channels = image.plane, math.prod(image.channel_shape)
        sides, layers = tuple(image.kept_shape[axis] for axis in image.plane), []
        if max(patch := tuple(math.ceil(side / MOST_PATCHES) for side in sides)) > 1:
            layers.append(Convolution(channels, patch, patch, rng=rng))
            sides, channels = layers[0].sides_after(sides), CHANNELS
        strides = tuple(2 if side > DENSE_SIDE else 1 for side in sides)
        self.convolutions = (*layers, last := Convolution(channels, (3, 3), strides, rng=rng))
        self.output = Linear(math.prod(last.sides_after(sides)) * CHANNELS, outputs, rng=rng)

    def __call__(self, image: Shaped[Array, "*axes"]) -> Float[Array, " output"]:
        x = jnp.moveaxis(image.astype(jnp.float32), self.plane, (0, 1))
        x = x.reshape(*x.shape[:2], -1)
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return standardised(self.output(x.ravel()))
