"""A function that Bench.Graph recorded, as a JAX function of its flattened arguments.

Nodes number their results as they come. The body of a loop or fold shares no value with anything
outside it, while a branch may read any value of its scope.
"""

import dataclasses
import functools

import jax
import numpy as np
from jax import lax

from . import ops
from .tensors import DTYPES


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    attributes: list
    operands: list
    # The number of each result, and its type and shape.
    results: range
    types: list
    # For each operand, its value if that is a constant scalar, or else None.
    known: list

    @property
    def dtype(self):
        return self.types[0][0]

    @property
    def shape(self):
        return self.types[0][1]

    def typed(self, values):
        """The values in the results' types. A wrong shape means that an op is misread."""
        values = values if isinstance(values, list | tuple) else [values]
        if [x.shape for x in values] != [shape for _, shape in self.types]:
            raise ValueError(f"{self.name} gave {[x.shape for x in values]}, not {self.types}")
        return [ops.cast(x, dtype) for x, (dtype, _) in zip(values, self.types)]


class Graph:
    """Traces into one computation, as EXLA's compiler makes."""

    def __init__(self, recorded):
        self.makers, self.scalars = [], {}
        for (name, *attributes), operands, types in recorded["nodes"]:
            first = len(self.makers)
            types = [(DTYPES[dtype], tuple(shape)) for dtype, shape in types]
            known = [self.scalars.get(operand) for operand in operands]
            node = Node(name, attributes, operands, range(first, first + len(types)), types, known)
            self.makers += [node] * len(types)
            if name == "constant" and not node.shape:
                self.scalars[first] = ops.constant(node, *attributes)[()]
        self.run = self.region(recorded["results"])

    def __call__(self, *inputs):
        results = self.run(inputs)
        # A lone array is microseconds cheaper to return than a list.
        return results[0] if len(results) == 1 else results

    def region(self, results, outside=frozenset()):
        """A function from parameters, and the values of the nodes `outside`, to `results`.

        A node that only a branch reads is left for that branch to compute.
        """
        nodes, pending = set(), list(results)
        while pending:
            node = self.makers[pending.pop()]
            if node not in nodes and node not in outside:
                nodes.add(node)
                pending += node.operands
        visible = outside | nodes
        ordered = sorted(nodes, key=lambda node: node.results.start)
        steps = [(node, self.step(node, visible)) for node in ordered]

        def run(parameters, outer=()):
            values = dict(outer)
            for node, step in steps:
                operands = [values[operand] for operand in node.operands]
                values.update(zip(node.results, step(operands, parameters, values)))
            return [values[result] for result in results]

        return run

    def step(self, node, visible):
        """A function from a node's operands, and its scope's parameters and values, to results."""
        match node.name, node.attributes:
            case "parameter", [index]:
                return lambda _operands, parameters, _values: [parameters[index]]
            case "after", []:
                return lambda operands, *_scope: operands[: len(node.results)]
            case "while", [condition, following]:
                test, body = self.region([condition]), self.region(following)
                return lambda state, *_scope: self.loop(
                    lambda state: ops.cast(test(state)[0], np.bool_), body, state
                )
            case "cond", branches:
                branches = [self.region(results, visible) for results in branches]
                return lambda operands, *scope: self.branch(
                    ops.cast(operands[0], np.bool_),
                    *(lambda run=run: node.typed(run(*scope)) for run in branches),
                )
        kernel = self.kernel(node)
        return lambda operands, *_scope: kernel(*operands)

    loop = staticmethod(lax.while_loop)
    branch = staticmethod(lax.cond)

    def kernel(self, node):
        match node.name, node.attributes:
            case "block", [default, positions]:
                run = Graph(default).run
                return lambda *operands: node.typed(run([operands[at] for at in positions]))
            case "fold" | "window_fold", [axes, result]:
                body = self.region([result])
                attributes = [axes, lambda total, x: ops.cast(body([x, total])[0], node.dtype)]
            case _, attributes:
                pass
        op = functools.partial(ops.named(node.name), node, *attributes)
        return lambda *operands: node.typed(op(*operands))


class EagerGraph(Graph):
    """Runs each op and block as a computation of its own, as EXLA's backend does."""

    @staticmethod
    def loop(test, body, state):
        while test(state):
            state = body(state)
        return state

    @staticmethod
    def branch(predicate, then, otherwise):
        return then() if predicate else otherwise()

    def kernel(self, node):
        if node.results.start in self.scalars:
            scalar = [jax.device_put(self.scalars[node.results.start])]
            return lambda: scalar
        return jax.jit(super().kernel(node))
