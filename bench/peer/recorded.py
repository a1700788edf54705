"""Times the programs of `make kit` with the excubecl command and with XLA, and prints a table.

Run it in the kit's folder: python -m peer.recorded [--device gpu] [classes or parts of names]
The classes share the time, so it ends when it should, whatever it has not reached.
"""

import argparse
import collections
import json
import multiprocessing
import pathlib
import subprocess
import sys
import tempfile
import time

# No program may take more seconds than this, with its compiling on both sides.
PROGRAM_SECONDS = 120
# For stopping a program, and printing the table.
SPARE_SECONDS = 10
# How many shares of the time a class gets, if not one.
SHARES = {"models": 12, "precision": 3, "dense": 2}
COLUMNS = [
    "Class",
    "Program",
    "ExCubecl, µs",
    "XLA, µs",
    "Ratio",
    "XLA's default precision, µs",
    "Difference",
]


def serve(connection, device):
    from . import comparison

    connection.send(comparison.open_xla(device))
    while True:
        connection.send(comparison.compare(device, *connection.recv()))


class Worker:
    """A process that holds XLA, so that a program that hangs or crashes costs only its own row."""

    def __init__(self, device):
        self.device, self.process, self.xla_device = device, None, "nothing"

    def compare(self, program, deadline):
        with tempfile.TemporaryDirectory() as folder:
            try:
                if not self.process:
                    self.start(deadline)
                # It stops the excubecl command by itself, before it can be stopped.
                self.connection.send((program, folder, deadline - 1))
                return self.receive(deadline)
            except (EOFError, OSError) as error:
                self.stop()
                is_late = isinstance(error, TimeoutError)
                return {"unfinished": True} if is_late else {"failure": "XLA's process ended"}

    def start(self, deadline):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.device), daemon=True)
        self.process.start()
        theirs.close()
        self.xla_device = self.receive(deadline)

    def receive(self, deadline):
        if not self.connection.poll(max(deadline - time.time(), 0)):
            raise TimeoutError
        return self.connection.recv()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None


def measure(programs, worker, deadline):
    """Each program's result by its name. The next is from the class that is furthest behind."""
    waiting, spent, results = collections.defaultdict(list), collections.Counter(), {}
    for program in programs:
        waiting[program["class"]].append(program)
    try:
        while any(waiting.values()) and (start := time.time()) < deadline - 1:
            name = min((name for name in waiting if waiting[name]), key=lambda name: spent[name])
            program = waiting[name].pop(0)
            print(f"{deadline - start:4.0f} s left: {program['label']}", file=sys.stderr)
            results[program["name"]] = worker.compare(
                program, min(start + PROGRAM_SECONDS, deadline)
            )
            spent[name] += (time.time() - start) / SHARES.get(name, 1)
    except KeyboardInterrupt:
        pass
    worker.stop()
    return results


def cells(result):
    ours, exact = result.get("ours"), result.get("exact")
    notes = [
        f"{result['difference']:.1e}" if "difference" in result else "",
        "out of time" if "unfinished" in result else "",
        f"FAILED: {result['failure']}" if "failure" in result else "",
    ]

    def microseconds(seconds):
        return f"{seconds * 1e6:.1f}" if seconds else ""

    return [
        microseconds(ours),
        microseconds(exact),
        f"{exact / ours:.2f}" if ours and exact else "",
        microseconds(result.get("default")),
        " ".join(filter(None, notes)),
    ]


def table(programs, results):
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for program in programs:
        if program["name"] in results:
            rows.append([program["class"], program["label"], *cells(results[program["name"]])])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, gpu or gpu:INDEX")
    parser.add_argument("--minutes", type=float, default=8, help="when to end, by default 8")
    parser.add_argument("filters", nargs="*", default=[""])
    arguments = parser.parse_args()
    deadline = time.time() + 60 * arguments.minutes - SPARE_SECONDS
    programs = [
        program
        for program in json.loads(pathlib.Path("programs/programs.json").read_text())
        if any(word == program["class"] or word in program["label"] for word in arguments.filters)
    ]
    if not programs:
        parser.error("no program matches: programs/programs.json lists them")
    devices = subprocess.check_output(["./excubecl", "devices"], text=True).splitlines()
    wanted = "gpu:0" if arguments.device == "gpu" else arguments.device
    device = next((line for line in devices if line.split()[0] == wanted), None)
    if not device:
        parser.error("\n".join([f"there is no device {wanted}, only:", *devices]))

    worker = Worker(arguments.device)
    results = measure(programs, worker, deadline)
    print(f"ExCubecl ran on {device.split(maxsplit=1)[1]}, and XLA on {worker.xla_device}.\n")
    print(table(programs, results))
    if missed := collections.Counter(p["class"] for p in programs if p["name"] not in results):
        counts = ", ".join(f"{count} of {name}" for name, count in missed.items())
        print(f"\nNot reached: {counts}. Name a class or a program, or give more --minutes.")
    sys.exit(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    main()
