"""Times one program of the kit with the excubecl command and with XLA, on the same inputs.

XLA's products are held to full precision. On a GPU, its default precision is timed too.
"""

import gzip
import json
import os
import pathlib
import statistics
import subprocess
import time

# Otherwise JAX takes three quarters of a GPU's memory, which the other side needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

from .tensors import DTYPES, difference, generate
from .timing import Compiled, wait_until_idle

SECONDS = 0.2
# By the size of a float in bytes, as a share of the largest value. Integers must be equal.
TOLERANCES = {1: 1 / 2, 2: 4 / 128, 4: 1e-4, 8: 1e-10}
# NumPy lacks these, so .npy files hold their bits.
STORED_AS = {DTYPES["bf16"]: np.uint16, DTYPES["f8"]: np.uint8, DTYPES["f8_e4m3fn"]: np.uint8}


def open_xla(device):
    """The name of the device that XLA takes."""
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    return jax.devices()[0].device_kind


def compare(device, program, folder, deadline):
    """The seconds of each side and the difference of their outputs, as far as they got."""
    result = {}
    try:
        recorded = json.load(gzip.open(f"programs/{program['name']}.json.gz"))
        inputs = generate([with_its_file(x) for x in recorded["inputs"]])
        result["ours"], outputs = ours(device, program, inputs, folder, deadline)
        with jax.default_matmul_precision("highest"):
            call = Compiled(recorded["graph"], inputs)
            result["exact"], expected = theirs(call), call.outputs()
        result["difference"] = largest_difference(outputs, expected)
        if result["difference"] > (allowed := tolerance(program, expected)):
            result["failure"] = f"over {allowed:.0e}"
        if jax.default_backend() != "cpu" and "HIGHEST" in call.lowered.as_text():
            result["default"] = theirs(Compiled(recorded["graph"], inputs))
    except subprocess.TimeoutExpired:
        result["unfinished"] = True
    except subprocess.CalledProcessError as error:
        result["failure"] = first_line(error.stderr) or f"excubecl ended with {error.returncode}"
    except Exception as error:
        result["failure"] = first_line(f"{type(error).__name__}: {error}")
    return result


def first_line(text):
    return text.strip().split("\n")[0][:200]


def with_its_file(described):
    match described["distribution"]:
        case ["file", name]:
            values = np.fromfile(f"programs/{name}", DTYPES[described["type"]])
            return described | {"distribution": ["given", values]}
    return described


def ours(device, program, inputs, folder, deadline):
    """The median seconds, and the outputs as stored."""
    paths = [f"{folder}/input-{index}.npy" for index in range(len(inputs))]
    for path, tensor in zip(paths, inputs):
        np.save(path, tensor.view(STORED_AS.get(tensor.dtype, tensor.dtype)))
    command = ["./excubecl", "bench", f"programs/{program['name']}.graph", *paths, "--json"]
    command += ["--device", device, "--precision", program["precision"]]
    command += ["--seconds", str(SECONDS), "--output", folder]
    timeout = deadline - time.time()
    done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=timeout)
    outputs = sorted(pathlib.Path(folder).glob("[0-9]*.npy"), key=lambda path: int(path.stem))
    return json.loads(done.stdout)["median"], [np.load(path) for path in outputs]


def theirs(call):
    call.sample(0)
    seconds = statistics.median(call.sample(SECONDS * 1e9)) / 1e9
    wait_until_idle()
    return seconds


def largest_difference(outputs, expected):
    """As a share of its output's largest value."""
    shares = [0.0]
    for found, wanted in zip(outputs, expected, strict=True):
        found = difference(found.view(wanted.dtype) if wanted.dtype in STORED_AS else found, wanted)
        shares.append(found["error"] and found["error"] / (found["scale"] or found["error"]))
    return max(shares)


def tolerance(program, outputs):
    match program["tolerance"]:
        case "by_type":
            floats = [x.real.itemsize for x in outputs if x.dtype.kind not in "iub"]
            return TOLERANCES[min(floats)] if floats else 0
        case None:
            return np.inf
    return program["tolerance"]
