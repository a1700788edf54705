"""The commands that Bench.Peer sends. Each takes tensors and returns (value, tensors).

A function is named "module.function". It gets JAX arrays, unless its module sets
TAKES_NUMPY. Its outputs are compared through its `canonical` attribute, where it has one.
"""

import importlib
import importlib.metadata
import os
import sys
import time

import jax
import numpy as np

from . import weights


class Call:
    """A function with its arguments, placed where it wants them."""

    def __init__(self, name, inputs):
        module, function = name.split(".")
        module = importlib.import_module(f".{module}", __package__)
        self.function = getattr(module, function)
        # With 64-bit types on, JAX would also widen the indices of 32-bit programs.
        self.x64 = any(x.dtype in (np.float64, np.int64, np.complex128) for x in inputs)
        self.on_jax = not getattr(module, "TAKES_NUMPY", False)
        with jax.enable_x64(self.x64):
            self.inputs = jax.device_put(inputs) if self.on_jax else inputs

    def outputs(self):
        # Nx.Random has the bit stream that JAX had before it made Threefry partitionable.
        like_nx = getattr(self.function, "draws_random_bits", False)
        with jax.enable_x64(self.x64), jax.threefry_partitionable(not like_nx):
            return [np.asarray(x) for x in jax.tree.leaves(self.function(*self.inputs))]

    def flops(self):
        if not hasattr(self.function, "lower"):
            return 0
        with jax.enable_x64(self.x64):
            return self.function.lower(*self.inputs).cost_analysis().get("flops", 0)

    def peak_bytes(self):
        if not hasattr(self.function, "lower"):
            return 0
        with jax.enable_x64(self.x64):
            memory = self.function.lower(*self.inputs).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    def sample(self, budget_ns):
        function, inputs, clock, samples = self.function, self.inputs, time.perf_counter_ns, []
        with jax.enable_x64(self.x64), jax.disable_jit(os.environ.get("EAGER") == "1"):
            deadline = clock() + budget_ns
            while not samples or clock() < deadline:
                start = clock()
                result = function(*inputs)
                if self.on_jax:
                    wait_for(result)
                samples.append(clock() - start)
                del result
        return samples


def wait_for(result):
    # The method is microseconds cheaper than the function, which walks a tree.
    if isinstance(result, jax.Array):
        result.block_until_ready()
    else:
        jax.block_until_ready(result)


def wait_until_idle():
    """Lets spinning worker threads fall asleep, so that they do not slow the other side."""
    for _ in range(25):
        used = time.process_time()
        # Other threads' time is added up only at the kernel's ticks, which can be 10 ms apart.
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


def difference(actual, expected):
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {actual.shape}, the peer has {expected.shape}")
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    error = float(np.max(np.abs(actual - expected)))
    return {
        "error": error if np.isfinite(error) else sys.float_info.max,
        "scale": float(np.max(np.abs(np.nan_to_num(expected)))),
    }


def draw(rng, distribution, shape):
    match distribution:
        case ["normal", deviation]:
            return rng.standard_normal(shape) * deviation
        case ["uniform", low, high]:
            return rng.uniform(low, high, shape)
        case ["integers", first, last]:
            return rng.integers(first, last + 1, shape)
        case ["positive_definite"]:
            a = rng.standard_normal(shape)
            return a @ a.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])
    raise ValueError(f"unknown distribution {distribution}")


class Session:
    def __init__(self, dtypes):
        self.dtypes = dtypes
        self.calls = {}

    def versions(self, _tensors):
        return {
            name: importlib.metadata.version(name) for name in ("jax", "numpy", "onnxruntime", "opencv-python-headless")
        }, []

    def download(self, _tensors, repository):
        return weights.folder(repository), []

    def generate(self, _tensors, inputs):
        rng = np.random.default_rng(0)
        return 0, [
            np.asarray(draw(rng, x["distribution"], x["shape"])).astype(self.dtypes[x["type"]])
            for x in inputs
        ]

    def bind(self, inputs, function):
        module = function.split(".")[0]
        self.calls[module] = Call(function, inputs)
        return module, []

    def outputs(self, _tensors, call):
        return 0, self.calls[call].outputs()

    def compare(self, actual, call):
        call = self.calls[call]
        canonical = getattr(call.function, "canonical", lambda *outputs: outputs)
        pairs = zip(canonical(*actual), canonical(*call.outputs()), strict=True)
        return [difference(*pair) for pair in pairs], []

    def flops(self, _tensors, call):
        return self.calls[call].flops(), []

    def peak_bytes(self, _tensors, call):
        return self.calls[call].peak_bytes(), []

    def sample(self, _tensors, call, budget_ns):
        samples = self.calls[call].sample(budget_ns)
        wait_until_idle()
        return samples, []
