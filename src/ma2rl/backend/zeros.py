"""Telling from a trace, with nothing compiled, that a value is zero whatever the inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

# Primitives by what makes their result zero: the first operand, any operand, or all of them.
FIRST = {
    *("broadcast_in_dim", "convert_element_type", "copy", "device_put", "stop_gradient"),
    *("reshape", "squeeze", "transpose", "slice", "dynamic_slice"),
    *("reduce_or", "reduce_and", "reduce_max", "reduce_min", "reduce_sum"),
}
ANY = {"and", "mul"}
ALL = {"or", "xor", "add", "max", "min", "gt", "ne", "concatenate", "stack"}


def is_always_zero(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether its one result is provably all zero, or false. Arguments may be mere shapes."""
    (zero,) = _zero_results(jax.make_jaxpr(function)(*arguments), ())
    return zero


def _zero_results(closed: Any, zero_inputs: Sequence[bool]) -> list[bool]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, map(_holds_zeros, closed.consts), strict=True))
    known |= zip(jaxpr.invars, zero_inputs, strict=False)

    def is_zero(atom: Any) -> bool:
        return _holds_zeros(atom.val) if isinstance(atom, Literal) else known.get(atom, False)

    for equation in jaxpr.eqns:
        operands = list(map(is_zero, equation.invars))
        known |= zip(equation.outvars, _propagated(equation, operands), strict=False)
    return list(map(is_zero, jaxpr.outvars))


def _propagated(equation: Any, operands: list[bool]) -> list[bool]:
    """For each result, or for none where nothing is known."""
    match name := equation.primitive.name:
        case "jit":
            return _zero_results(equation.params["jaxpr"], operands)
        case "scan":  # What is carried may be zero only at first.
            constants = operands[: equation.params.get("num_consts", 0)]
            return _zero_results(equation.params["jaxpr"], constants)
        case "cond":
            branches = [_zero_results(each, operands[1:]) for each in equation.params["branches"]]
            return list(map(all, zip(*branches, strict=True)))
        case "select_n":
            return [all(operands[1:])]
    if name in FIRST:
        return operands[:1]
    return [any(operands) if name in ANY else name in ALL and all(operands)]


def _holds_zeros(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    return not (is_key or np.asarray(value).any())
