"""Speed and memory beside stock SB3, SBX and RLeXplore: tox -e benchmark [-- SECTION ...]

Each contestant lives in a process of its own, on one thread. They take turns, and a figure is the median over the
turns of CPU time, so that a busy machine slows all of them alike.
"""

import argparse
import multiprocessing
import os
import platform
import resource
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

from benchmarks import contestants, to_policy, whole_command

PROCESSES = multiprocessing.get_context("spawn")
TURNS = 7
OURS = ("ours, no bonus", "ours, counts", "ours, RND", "callback, counts", "callback, RND")


def serve(connection: Connection, workload: str, name: str, changes: dict[str, Any]) -> None:
    model, callback, steps = contestants.make(workload, name, changes)
    while connection.recv():
        before, started = model.num_timesteps, time.process_time()
        model.learn(steps, callback=callback, reset_num_timesteps=False)
        rate = (model.num_timesteps - before) / (time.process_time() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if platform.system() == "Darwin" else 2**10)
        connection.send((rate, peak))


def race(title: str, entries: dict[str, tuple[str, str, dict[str, Any]]]) -> None:
    """Print each entry's steps a second and peak memory, and their ratios to the first entry's."""
    turns: dict[str, list[tuple[float, float]]] = {label: [] for label in entries}
    with ExitStack() as stack:
        connections = {}
        for label, entry in entries.items():
            connections[label], theirs = PROCESSES.Pipe()
            process = PROCESSES.Process(target=serve, args=(theirs, *entry), daemon=True)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(connections[label].send, False)
        for _ in range(1 + TURNS):  # the first fills replay and compiles, and does not count
            for label, connection in connections.items():
                connection.send(True)
                turns[label].append(connection.recv())
    first = next(iter(turns.values()))
    print(f"\n| {title} | steps a second | ratio | peak MiB | ratio |\n|---|--:|--:|--:|--:|")
    for label, own in turns.items():
        ratio = median(rate / other for (rate, _), (other, _) in zip(own[1:], first[1:], strict=True))
        rate, peak = median(rate for rate, _ in own[1:]), own[-1][1]
        print(f"| {label} | {rate:,.0f} | {ratio:.2f} | {peak:.0f} | {peak / first[-1][1]:.2f} |", flush=True)


def speed() -> None:
    for workload in contestants.WORKLOADS:
        peers = () if "defaults" in workload else ("SBX", "SB3 with RLeXplore's RND")
        race(workload, {name: (workload, name, {}) for name in ("stock SB3", *peers, *OURS)})


def scaling() -> None:
    changes = {
        "DQN": {"10 times the steps before": {"head_start": 10}, "10 times the replay": {"buffer_size": 10**6}},
        "PPO": {"10 times the steps before": {"head_start": 10}},
    }
    for workload, n_envs in (("DQN", 1), ("PPO", 16)):
        more_envs = {"n_envs": 10 * n_envs} | ({"gradient_steps": 80} if workload == "DQN" else {})
        variants = {"as above": {}} | changes[workload] | {"10 times the environments": more_envs}
        race(f"{workload}, ours with RND", {label: (workload, "ours, RND", v) for label, v in variants.items()})


SECTIONS = {"speed": speed, "scaling": scaling, "policy": to_policy.report, "command": whole_command.report}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all if left out")
    for section in parser.parse_args().sections or SECTIONS:
        SECTIONS[section]()
