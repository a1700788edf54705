"""Times the programs of `make kit` with the excubecl command and with XLA, on the same inputs.

Run it in the kit's folder: python -m peer.recorded [--device gpu] [classes or parts of names]
XLA's products are held to full precision. On a GPU, its default precision is timed too.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

# Otherwise JAX takes three quarters of a GPU's memory, which the other side needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

from .tensors import DTYPES, difference, generate
from .timing import Compiled, wait_until_idle

SECONDS = 0.3
# By the size of a float in bytes, as a share of the largest value. Integers must be equal.
TOLERANCES = {2: 4 / 128, 4: 1e-4, 8: 1e-10}


def ours(file, inputs, device):
    """The median seconds, and the outputs as stored."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/input-{index}.npy" for index in range(len(inputs))]
        for path, tensor in zip(paths, inputs):
            np.save(path, tensor)
        options = ["--json", "--device", device, "--seconds", str(SECONDS), "--output", folder]
        command = ["./excubecl", "bench", f"programs/{file}", *paths, *options]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        outputs = sorted(pathlib.Path(folder).glob("[0-9]*.npy"), key=lambda path: int(path.stem))
        return figures["median"], [np.load(path) for path in outputs]


def theirs(call):
    call.sample(0)
    seconds = statistics.median(call.sample(SECONDS * 1e9)) / 1e9
    wait_until_idle()
    return seconds


def check(call, outputs):
    expected = call.outputs()
    is_bf16 = [x.dtype == DTYPES["bf16"] for x in expected]
    outputs = [x.view(DTYPES["bf16"]) if flag else x for x, flag in zip(outputs, is_bf16)]
    floats = [x.real.itemsize for x in outputs if x.dtype.kind not in "iub"]
    tolerance = TOLERANCES[min(floats)] if floats else 0
    for pair in zip(outputs, expected, strict=True):
        found = difference(*pair)
        if found["error"] > tolerance * found["scale"]:
            raise ValueError(f"an output is {found['error']:.3g} from XLA's")


def row(program, device):
    inputs = generate(program["inputs"])
    time, outputs = ours(program["file"], inputs, device)
    with jax.default_matmul_precision("highest"):
        call = Compiled(program["graph"], inputs)
        check(call, outputs)
        exact = theirs(call)
    default = f"{theirs(Compiled(program['graph'], inputs)) * 1e6:.1f}" if device != "cpu" else ""
    return f"{time * 1e6:.1f} | {exact * 1e6:.1f} | {exact / time:.2f} | {default}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, gpu or gpu:INDEX")
    parser.add_argument("filters", nargs="*", default=[""])
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    subprocess.run(["./excubecl", "devices"], check=True)
    print(f"ExCubecl runs on {arguments.device}, and XLA on {jax.devices()[0].device_kind}.\n")
    print(
        "| Program | ExCubecl, µs | XLA (through JAX), µs | Ratio | XLA's default precision, µs |"
    )
    print("|---|---|---|---|---|")
    failed = False
    for program in json.loads(pathlib.Path("programs/programs.json").read_text()):
        if any(word == program["class"] or word in program["label"] for word in arguments.filters):
            try:
                cells = row(program, arguments.device)
            except (subprocess.CalledProcessError, ValueError) as error:
                cells, failed = f"failed: {error} | | |", True
            print(f"| {program['label']} | {cells} |", flush=True)
    sys.exit(failed)


main()
