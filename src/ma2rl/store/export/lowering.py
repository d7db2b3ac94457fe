"""A traced JAX function as an ONNX graph, in which symbolic axes stay dynamic.

It covers the primitives of small networks. jax2onnx covers many more, but its 0.17 turns plain
indexing under a dynamic batch, such as `rows[0]`, into a graph that fails when run.
"""

import ast
import functools
import itertools
import string
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from ma2rl.core.errors import InputError

OPSET = 18
MAX_UNROLLED = 32

# A value in the graph is its name. An axis length is an int, or one of JAX's symbolic sums.
Value = str
Length = Any
# A `JaxprEqn`. JAX's own annotation does not say that its operands are arrays.
Equation = Any
# What an input holds where a caller leaves it out.
Default = typing.Literal["true", "uniform"]

SAME_IN_ONNX = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "pow", "max", "min", "neg")},
    **{name: name.title() for name in ("abs", "sign", "exp", "log", "sqrt", "tanh", "erf")},
    **{name: name.title() for name in ("sin", "cos", "floor", "and", "or", "not")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}
REDUCTIONS = {"sum": "Sum", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
ARITHMETIC = {"Add": "Add", "Sub": "Sub", "Mult": "Mul", "Pow": "Pow"}
FUNCTIONS = {"floordiv": "Div", "mod": "Mod", "max": "Max", "min": "Min"}


def lower(
    function: Callable[..., Sequence[jax.Array]],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    outputs: Sequence[str],
    optional: Mapping[str, Default],
) -> ModelProto:
    """A model of `function`, which takes `inputs` as keywords and returns `outputs` in order.

    A caller may leave out the `optional` ones.
    """
    traced = jax.make_jaxpr(lambda *arrays: function(**dict(zip(inputs, arrays, strict=True))))
    program = traced(*inputs.values())
    graph = _Graph({name: array for name, array in inputs.items() if name not in optional})
    arguments = [
        graph.given_or(name, array, optional[name]) if name in optional else name
        for name, array in inputs.items()
    ]
    for name, value in zip(outputs, graph.call(program, arguments), strict=True):
        graph.nodes.append(helper.make_node("Identity", [value], [name]))

    needed = set(outputs)
    pruned = helper.make_graph(
        _needed(graph.nodes, needed),  # Leaves out what is only for display.
        "step",
        [_declared(name, array, optional=name in optional) for name, array in inputs.items()],
        list(map(_declared, outputs, program.out_avals)),
        [tensor for tensor in graph.constants.values() if tensor.name in needed],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(pruned, opset_imports=opsets, producer_name="ma2rl")


def _needed(nodes: Sequence[NodeProto], values: set[Value]) -> list[NodeProto]:
    """Those that the `values` depend on. Their inputs join the set."""

    def inputs(node: NodeProto) -> list[Value]:
        inner = (each for attribute in node.attribute for each in attribute.g.node)
        return [*node.input, *itertools.chain.from_iterable(map(inputs, inner))]

    kept = []
    for node in reversed(nodes):
        if values.intersection(node.output):
            values.update(inputs(node))
            kept.append(node)
    return kept[::-1]


def _declared(name: str, array: Any, *, optional: bool = False) -> ValueInfoProto:
    shape = [length if isinstance(length, int) else str(length) for length in array.shape]
    kind = helper.make_tensor_type_proto(_onnx_type(array.dtype), shape)
    return helper.make_value_info(name, helper.make_optional_type_proto(kind) if optional else kind)


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _Graph:
    def __init__(self, inputs: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self.nodes: list[NodeProto] = []
        self._numbers = itertools.count()
        self.constants: dict[tuple[Any, ...], TensorProto] = {}
        self._axes = {
            str(length): self.op("Shape", name, start=axis, end=axis + 1)
            for name, array in inputs.items()
            for axis, length in enumerate(array.shape)
        }

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, outputs: int, *inputs: Value, **attributes: Any) -> list[Value]:
        names = [f"{kind.lower()}{next(self._numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def constant(self, values: Any, dtype: Any = np.int64) -> Value:
        array = np.asarray(values, dtype)
        tensor = numpy_helper.from_array(array, f"constant{len(self.constants)}")
        return self.constants.setdefault((array.dtype, array.shape, array.tobytes()), tensor).name

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.op("Cast", value, to=_onnx_type(dtype))

    def given_or(self, name: str, array: jax.ShapeDtypeStruct, default: Default) -> Value:
        """An optional input, or what stands in for it."""

        def branch(kind: str, source: Value) -> GraphProto:
            result = helper.make_tensor_value_info(f"{name}.{kind}", _onnx_type(array.dtype), None)
            return helper.make_graph(
                [helper.make_node(kind, [source], [result.name])], kind, [], [result]
            )

        zeros = self.op("ConstantOfShape", self.lengths(array.shape))
        if default == "uniform":
            stand_in = self.op("RandomUniformLike", zeros)
        else:
            stand_in = self.op("Not", self.cast(zeros, bool))
        return self.op(
            "If",
            self.op("OptionalHasElement", name),
            then_branch=branch("OptionalGetElement", name),
            else_branch=branch("Identity", stand_in),
        )

    def lengths(self, lengths: Sequence[Length]) -> Value:
        """Axis lengths as a vector, worked out from the inputs' shapes where they are symbolic."""
        if not any(map(jax.export.is_symbolic_dim, lengths)):
            return self.constant(lengths)
        formulas = (ast.parse(str(each).replace("^", "**"), mode="eval").body for each in lengths)
        return self.op("Concat", *map(self._evaluate, formulas), axis=0)

    def _evaluate(self, formula: ast.expr) -> Value:
        match formula:
            case ast.Name(axis):
                return self._axes[axis]
            case ast.UnaryOp(_, operand):
                return self.op("Neg", self._evaluate(operand))
            case ast.BinOp(left, operator, right):
                kind = ARITHMETIC[type(operator).__name__]
                return self.op(kind, self._evaluate(left), self._evaluate(right))
            case ast.Call(ast.Name(function), arguments):
                return self.op(FUNCTIONS[function], *map(self._evaluate, arguments))
        return self.constant([ast.literal_eval(formula)])

    def call(self, program: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, program.consts, strict=True):
            values[variable] = self.constant(array, variable.aval.dtype)

        def read(atom: Any) -> Value:
            literal = isinstance(atom, Literal)
            return self.constant(atom.val, atom.aval.dtype) if literal else values[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, *map(read, equation.invars))
            results = [results] if isinstance(results, str) else results
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Equation, *xs: Value) -> Value | list[Value]:
        op, constant, lengths = self.op, self.constant, self.lengths
        name, params = equation.primitive.name, equation.params
        shapes = [atom.aval.shape for atom in equation.invars]
        shape, dtype = equation.outvars[0].aval.shape, equation.outvars[0].aval.dtype
        match name:
            case _ if name in SAME_IN_ONNX:
                return op(SAME_IN_ONNX[name], *xs)
            case "jit" | "custom_jvp_call":
                return self.call(params.get("jaxpr") or params["call_jaxpr"], xs)
            case "scan" if unrolled := self._unrolled(equation, *xs):
                return unrolled
            case "cond" if len(params["branches"]) == 2:
                return self._either(equation, *xs)
            case "top_k":
                values, places = self.ops("TopK", 2, *xs, constant([params["k"]]))
                return [values, self.cast(places, np.int32)]
            case "stop_gradient" | "copy":
                return xs[0]
            case "convert_element_type":
                return self.cast(xs[0], dtype)
            case "ne":
                return op("Not", op("Equal", *xs))
            case "square":
                return op("Mul", *xs, *xs)
            case "integer_pow":
                return op("Pow", *xs, constant(params["y"], dtype))
            case "rsqrt":
                return op("Reciprocal", op("Sqrt", *xs))
            case "logistic":  # onnxruntime's `Sigmoid` keeps few digits of a small result.
                return op("Reciprocal", op("Add", op("Exp", op("Neg", *xs)), constant(1, dtype)))
            case "log1p":
                return op("Log", op("Add", *xs, constant(1, dtype)))
            case "expm1":
                return op("Sub", op("Exp", *xs), constant(1, dtype))
            case "erfc":
                return op("Sub", constant(1, dtype), op("Erf", *xs))
            case "is_finite":
                return op("Not", op("Or", op("IsNaN", *xs), op("IsInf", *xs)))
            case "select_n" if len(xs) == 3:
                return self._on_numbers(dtype, xs[:0:-1], lambda *ys: op("Where", xs[0], *ys))
            case _ if kind := REDUCTIONS.get(name.removeprefix("reduce_")):
                reduce = functools.partial(op, f"Reduce{kind}", keepdims=0, noop_with_empty_axes=1)
                return self._on_numbers(dtype, xs, lambda x: reduce(x, constant(params["axes"])))
            case "argmax" | "argmin":
                index = op(f"Arg{name[3:].title()}", *xs, axis=params["axes"][0], keepdims=0)
                return self.cast(index, dtype)
            case "cumsum":
                return op("CumSum", *xs, constant(params["axis"]), reverse=int(params["reverse"]))
            case "dot_general":
                return self._dot(equation, *xs)

            case "dim_as_value":
                return self.cast(op("Squeeze", lengths([params["dim"]])), dtype)
            case "iota":
                axis = params["dimension"]
                count = op("Range", constant(0), op("Squeeze", lengths([shape[axis]])), constant(1))
                return self._broadcast(self.cast(count, dtype), [shape[axis]], [axis], shape)
            case "broadcast_in_dim" if 0 in shape:  # onnxruntime misjudges an `Expand` to nothing.
                return self.cast(op("ConstantOfShape", lengths(shape)), dtype)
            case "broadcast_in_dim":
                return self._broadcast(xs[0], shapes[0], params["broadcast_dimensions"], shape)
            case "squeeze":
                return op("Squeeze", *xs, constant(params["dimensions"]))
            case "reshape" if params["dimensions"] is None:
                return op("Reshape", *xs, lengths(shape), allowzero=1)
            case "transpose":
                return op("Transpose", *xs, perm=list(map(int, params["permutation"])))
            case "concatenate":
                return op("Concat", *xs, axis=params["dimension"])
            case "stack":
                parts = (op("Unsqueeze", x, constant([params["axis"]])) for x in xs)
                return op("Concat", *parts, axis=params["axis"])
            case "tile":
                return op("Tile", *xs, lengths(params["reps"]))
            case "pad" if not any(between for *_, between in params["padding_config"]):
                before, after, _ = zip(*params["padding_config"], strict=True)
                return op("Pad", xs[0], lengths([*before, *after]), xs[1])
            case "split":
                offsets = itertools.accumulate(params["sizes"], initial=0)
                return [
                    self._window(xs[0], lengths([start]), {params["axis"]: size})
                    for start, size in zip(offsets, params["sizes"], strict=False)
                ]
            case "slice":
                starts, ends = lengths(params["start_indices"]), lengths(params["limit_indices"])
                strides = constant(params["strides"] or [1] * len(shape))
                return op("Slice", *xs, starts, ends, constant(range(len(shape))), strides)
            case "dynamic_slice":
                corner = (op("Unsqueeze", self.cast(x, np.int64), constant([0])) for x in xs[1:])
                return self._window(xs[0], op("Concat", *corner, axis=0), dict(enumerate(shape)))
            case "gather" if picked := self._gather(equation, *xs) or self._look_up(equation, *xs):
                return picked
        raise InputError(f"This network uses JAX's {name} in a way that export does not cover.")

    def _either(self, equation: Equation, index: Value, *xs: Value) -> list[Value]:
        """A choice that the whole batch shares."""

        def branch(program: ClosedJaxpr) -> GraphProto:
            outer, self.nodes = self.nodes, []
            names = [self.op("Identity", each) for each in self.call(program, xs)]
            nodes, self.nodes = _needed(self.nodes, set(names)), outer
            types = (_onnx_type(each.dtype) for each in program.out_avals)
            results = map(helper.make_tensor_value_info, names, types, itertools.repeat(None))
            return helper.make_graph(nodes, names[0], [], list(results))

        no, yes = map(branch, equation.params["branches"])
        count, condition = len(equation.outvars), self.cast(index, bool)
        return self.ops("If", count, condition, then_branch=yes, else_branch=no)

    def _unrolled(self, equation: Equation, *xs: Value) -> list[Value] | None:
        """A short loop that gives only its carry, as in a polynomial."""
        params = equation.params
        # JAX's versions count a scan's parts differently. What it scans or stacks has another axis.
        length, body = params["length"], params["jaxpr"]
        last, carried = (
            sum(atom.aval.ndim == inner.ndim for atom, inner in zip(*pair, strict=True))
            for pair in ((equation.invars, body.in_avals), (equation.outvars, body.out_avals))
        )
        first, stacks = last - carried, len(equation.outvars) > carried
        if stacks or not isinstance(length, int) or length > MAX_UNROLLED:
            return None
        carry = list(xs[first:last])
        for index in range(length)[:: -1 if params["reverse"] else 1]:
            items = (self.op("Gather", x, self.constant(index), axis=0) for x in xs[last:])
            carry = self.call(params["jaxpr"], [*xs[:first], *carry, *items])
        return carry

    def _on_numbers(self, dtype: Any, xs: Sequence[Value], apply: Callable[..., Value]) -> Value:
        """For operators that take no booleans."""
        if dtype != np.bool_:
            return apply(*xs)
        result = apply(*(self.cast(x, np.int32) for x in xs))
        # The maximum of no numbers is negative, so a cast would make it true.
        return self.op("Greater", result, self.constant(0, np.int32))

    def _broadcast(
        self, x: Value, before: Sequence[Length], kept: Sequence[int], after: Sequence[Length]
    ) -> Value:
        old = dict(zip(kept, before, strict=True))
        if new := [axis for axis in range(len(after)) if axis not in old]:
            x = self.op("Unsqueeze", x, self.constant(new))
        stretched = any(old.get(axis, 1) != length for axis, length in enumerate(after))
        return self.op("Expand", x, self.lengths(after)) if stretched else x

    def _dot(self, equation: Equation, *xs: Value) -> Value:
        summed, shared = equation.params["dimension_numbers"]
        ranks = [atom.aval.ndim for atom in equation.invars]
        xs = tuple(self.cast(x, equation.outvars[0].aval.dtype) for x in xs)  # One may be a mask.
        if ranks[1] == 2 and not shared[0] and (*summed[0], *summed[1]) == (ranks[0] - 1, 0):
            return self.op("MatMul", *xs)  # A layer's weights, for which runtimes are fastest.
        letters = iter(string.ascii_lowercase)
        left, right = ([next(letters) for _ in range(rank)] for rank in ranks)
        for a, b in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
            right[b] = left[a]
        result = [left[axis] for axis in shared[0]]
        result += [letter for letter in left + right if (letter in left) != (letter in right)]
        return self.op("Einsum", *xs, equation="".join([*left, ",", *right, "->", *result]))

    def _window(self, x: Value, starts: Value, sizes: Mapping[int, Length]) -> Value:
        ends = self.op("Add", starts, self.lengths(list(sizes.values())))
        return self.op("Slice", x, starts, ends, self.constant(list(sizes)))

    def _gather(self, equation: Equation, x: Value, indices: Value) -> Value | None:
        """Indexing by numbers and slices, or by one array of row numbers."""
        op, constant, lengths = self.op, self.constant, self.lengths
        numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        shape, index_shape = (atom.aval.shape for atom in equation.invars)
        result, axes = equation.outvars[0].aval.shape, numbers.start_index_map
        whole = all(sizes[axis] == shape[axis] for axis in range(len(shape)) if axis not in axes)
        indices = self.cast(indices, np.int64)
        if numbers.operand_batching_dims:
            by_agent = numbers.operand_batching_dims == numbers.start_indices_batching_dims == (0,)
            rows = axes == numbers.collapsed_slice_dims == (1,) and tuple(sizes[2:]) == shape[2:]
            plain = len(index_shape) == 3 and numbers.offset_dims == tuple(range(2, len(result)))
            return op("GatherND", x, indices, batch_dims=1) if by_agent and rows and plain else None
        if not whole:
            return None
        if len(index_shape) == 1:
            part = self._window(x, indices, {axis: sizes[axis] for axis in axes})
            return op("Reshape", part, lengths(result), allowzero=1)
        if len(index_shape) == 2 and len(axes) == 1 and axes == numbers.collapsed_slice_dims:
            picked = op("Gather", x, op("Squeeze", indices, constant([1])), axis=int(axes[0]))
            (place,) = set(range(len(result))) - set(numbers.offset_dims)
            order = [axis for axis in range(len(result)) if axis != axes[0]]
            return op("Transpose", picked, perm=[*order[:place], int(axes[0]), *order[place:]])
        return None

    def _look_up(self, equation: Equation, table: Value, indices: Value) -> Value | None:
        """Whole rows of a shared table, by an array of any shape, as in an embedding."""
        numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        shape, index_shape = (atom.aval.shape for atom in equation.invars)
        result = equation.outvars[0].aval.shape
        by_row = numbers.start_index_map[:1] == (0,) and tuple(sizes) == (1, *shape[1:])
        rows_last = numbers.offset_dims == tuple(range(len(index_shape) - 1, len(result)))
        if numbers.operand_batching_dims or not (by_row and rows_last):
            return None
        rows = self.op("Gather", indices, self.constant(0), axis=-1)
        picked = self.op("Gather", table, self.cast(rows, np.int64))
        return self.op("Reshape", picked, self.lengths(result), allowzero=1)
