"""The kinds of call that can be checked and timed."""

import contextlib
import functools
import importlib
import time

import jax
import numpy as np

from .graph import EagerGraph, Graph


class Call:
    """A function with its arguments, placed where it wants them."""

    setting = contextlib.nullcontext

    def outputs(self):
        with self.setting():
            return [np.asarray(x) for x in jax.tree.leaves(self.function(*self.inputs))]

    def canonical(self, outputs):
        """The outputs in a form that is unique, for results that are not."""
        return getattr(self.function, "canonical", lambda *same: same)(*outputs)

    def figures(self):
        return {}

    def sample(self, budget_ns):
        function, inputs, clock, samples = self.function, self.inputs, time.perf_counter_ns, []
        with self.setting():
            deadline = clock() + budget_ns
            while not samples or clock() < deadline:
                start = clock()
                result = function(*inputs)
                wait_for(result)
                samples.append(clock() - start)
                del result
        return samples


class Named(Call):
    """A "module.function" of this package, which gets NumPy arrays and keyword options."""

    def __init__(self, name, inputs, options):
        module, function = name.split(".")
        function = getattr(importlib.import_module(f".{module}", __package__), function)
        self.function = functools.partial(function, **options) if options else function
        self.inputs, self.options = inputs, options
        self.weight_bytes = getattr(function, "weight_bytes", None)

    def figures(self):
        return {"weight_bytes": self.weight_bytes(**self.options)} if self.weight_bytes else {}


class Recorded(Call):
    """A recorded graph. It states every type, so 64-bit types can be on without widening any."""

    setting = functools.partial(jax.enable_x64, True)

    def __init__(self, graph, inputs):
        with self.setting():
            self.inputs = jax.device_put(inputs)
            self.function = self.prepare(graph)


class Compiled(Recorded):
    def prepare(self, graph):
        self.lowered = jax.jit(Graph(graph)).lower(*self.inputs)
        return self.lowered.compile()

    def figures(self):
        memory = self.function.memory_analysis()
        return {
            "peak_bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes,
            "weight_bytes": memory.argument_size_in_bytes,
        }

    def flops(self):
        return self.lowered.cost_analysis().get("flops", 0)


class Eager(Recorded):
    def prepare(self, graph):
        return EagerGraph(graph)


class Compiling(Recorded):
    """Only XLA's compiler is timed: EXLA would not pay for tracing in Python."""

    def prepare(self, graph):
        lowered = jax.jit(Graph(graph)).lower(*self.inputs)
        return lambda *_inputs: lowered.compile()


def wait_for(result):
    # The method is microseconds cheaper than jax.block_until_ready, which walks a tree.
    for x in result if isinstance(result, list) else [result]:
        if isinstance(x, jax.Array):
            x.block_until_ready()


def wait_until_idle():
    """Lets spinning worker threads fall asleep, so that they do not slow the other side."""
    for _ in range(25):
        used = time.process_time()
        # Other threads' time is added up only at the kernel's ticks, which can be 10 ms apart.
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
