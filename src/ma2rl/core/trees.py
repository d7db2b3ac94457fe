"""Small operations on pytrees of arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

Tree = TypeVar("Tree")


def over(axes: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, mapped over the first `axes` axes of every argument."""
    for _ in range(axes):
        function = jax.vmap(function)
    return function


def assembled(kind: type[Tree], **fields: Any) -> Tree:
    """`kind(**fields)` without Equinox's checks, which take as long as a light simulator's step."""
    module = object.__new__(kind)
    vars(module).update(fields)
    return module


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack(trees: Iterable[Tree]) -> Tree:
    """On the host, under a new first axis."""
    stacked: Tree = jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
    return stacked


def merge_axes(tree: Tree, first: int) -> Tree:
    """Join axis `first` with the next."""

    def merge(leaf: Array) -> Array:
        before, (outer, inner), after = np.split(np.array(leaf.shape), [first, first + 2])
        return leaf.reshape(*before, outer * inner, *after)

    return jax.tree.map(merge, tree)


def pad_to(leaf: Any, shape: Sequence[int], pad: Callable[..., Any] = jnp.pad) -> Any:
    """With zeros at the end of each axis."""
    if leaf.shape == tuple(shape):
        return leaf
    return pad(leaf, [(0, new - old) for new, old in zip(shape, leaf.shape, strict=True)])


def zero_where(mask: Bool[Array, "*batch"], tree: Tree) -> Tree:
    """`tree` with zeros where `mask`, which covers each leaf's leading axes."""

    def cleared(leaf: Array) -> Array:
        covering = mask.reshape(mask.shape + (1,) * (leaf.ndim - mask.ndim))
        return jnp.where(covering, jnp.zeros((), leaf.dtype), leaf)

    return jax.tree.map(cleared, tree)


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Any) -> dict[str, Any]:
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def host_zeros(template: Any, *leading: int) -> Any:
    """NumPy zeros in the shapes of `template`, behind `leading` axes. Nothing is compiled."""
    return jax.tree.map(lambda leaf: np.zeros((*leading, *leaf.shape), leaf.dtype), template)
