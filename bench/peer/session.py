"""The commands that Bench.Peer sends. Each takes tensors and returns (value, tensors)."""

import importlib.metadata

from . import tensors, timing, weights

PACKAGES = ("jax", "llama-cpp-python", "numpy", "onnxruntime", "opencv-python-headless")
MODES = {"compiled": timing.Compiled, "eager": timing.Eager, "compiling": timing.Compiling}


class Session:
    def __init__(self):
        self.calls = {}

    def versions(self, _tensors):
        return {name: importlib.metadata.version(name) for name in PACKAGES}, []

    def download(self, _tensors, repository):
        return weights.folder(repository), []

    def generate(self, _tensors, inputs):
        return 0, tensors.generate(inputs)

    def bind(self, inputs, function, options):
        module = function.split(".")[0]
        self.calls[module] = timing.Named(function, inputs, options)
        return module, []

    def bind_graph(self, inputs, graph, mode):
        # Frees the last model's weights before the next one's are placed.
        self.calls.pop("xla", None)
        self.calls["xla"] = MODES[mode](graph, inputs)
        return "xla", []

    def evaluate(self, inputs, function):
        return 0, timing.Named(function, inputs, {}).outputs()

    def outputs(self, _tensors, call):
        return 0, self.calls[call].outputs()

    def compare(self, actual, call):
        call = self.calls[call]
        pairs = zip(call.canonical(actual), call.canonical(call.outputs()), strict=True)
        return [tensors.difference(*pair) for pair in pairs], []

    def figures(self, _tensors, call):
        return self.calls[call].figures(), []

    def flops(self, _tensors, call):
        return getattr(self.calls[call], "flops", lambda: 0)(), []

    def sample(self, _tensors, call, budget_ns):
        samples = self.calls[call].sample(budget_ns)
        timing.wait_until_idle()
        return samples, []
