"""Speed and memory beside stock SB3, SBX and RLeXplore: tox -e benchmark [-- TABLE ...]

Each contestant lives in a process of its own, on one thread. They take turns, and a figure is the median over the
turns of CPU time, so that a busy machine slows all of them alike. The tables go into docs/speed.md.
"""

import argparse
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

from benchmarks import to_policy, whole_command
from benchmarks.contestants import Entry
from benchmarks.race import TURNS, player, race
from benchmarks.tasks import ATARI, FOR_SAC, INPUTS, MASKED, MINIGRID, SHAPES

#: Rows of cells, of which the first has the headings.
Table = list[list[str]]

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
INTERFACES = {
    "`BonusDQN`": ("DQN", "ours"),
    "`DualCriticPPO`": ("PPO", "ours"),
    "callback, DQN": ("DQN", "callback"),
    "callback, PPO": ("PPO", "callback"),
    "`BonusWrapper`": ("PPO", "BonusWrapper"),
    "`VecBonusWrapper`": ("PPO", "VecBonusWrapper"),
}
ROUTES = {"stock": "stock, no bonus", "RLeXplore": "RLeXplore", "callback": "`BonusCallback`", "ours": "our class"}
VEC_ENVS = {f"`{kind}`": Entry(MINIGRID, "PPO", "train", settings={"vec_env": kind}) for kind in ("dummy", "envpool")}


def default_entries() -> Iterator[tuple[str, Entry]]:
    rows = [(algorithm, name, SHAPES[name]) for algorithm in ("PPO", "DQN") for name in list(SHAPES)[:3]]
    for algorithm, name, task in [*rows, *(("SAC", name, task) for name, task in FOR_SAC.items())]:
        turns = math.ceil(1024 / task.steps)  # until replay is past its first rows
        yield f"{algorithm}, {name}", Entry(task, algorithm, "ours", "tile_count", head_start=turns)


def shape_entries(algorithm: str) -> Iterator[tuple[str, Entry]]:
    tasks = ((name, task) for name, task in SHAPES.items() if algorithm in task.algorithms)
    return ((name, Entry(task, algorithm, "ours", task.bonus)) for name, task in tasks)


def bonus_entries(inputs: str) -> Iterator[tuple[str, dict[str, Entry]]]:
    from sb3_explore.bonuses import BONUSES

    for bonus in BONUSES:
        yield bonus, {name: Entry(INPUTS[inputs], *route, bonus) for name, route in INTERFACES.items()}


def default_table() -> Table:
    """The default bonus, with and without a user's callback, beside stock SB3 with neither."""
    table = [["`TileCount`", "stock", "ours", "over stock", "with a callback, over stock", "over no callback"]]
    with player() as first, player() as second, player() as third:
        for name, entry in default_entries():
            entries = {"alone": entry, "with callback": replace(entry, has_callback=True)}
            players = {"alone": first, "with callback": second, "stock": third}
            alone, watched, stock = race(entries | {"stock": replace(entry, kind="stock")}, players, turns=9).values()
            ratios = f"{alone.over(stock):.1f}", f"{watched.over(stock):.1f}", f"{watched.over(alone):.2f}"
            table.append([name, f"{stock.rate:,.0f}", f"{alone.rate:,.0f}", *ratios])
    return table


def shapes_table(algorithm: str) -> Table:
    """Our algorithm with a bonus, beside the peers with none."""
    table = [[algorithm, "stock", "SBX", "ours", "over stock", "over the fastest peer", "memory over stock"]]
    for name, entry in shape_entries(algorithm):
        has_sbx = entry.task.policy == "MlpPolicy" and "one-hot" not in name
        results = race({kind: replace(entry, kind=kind) for kind in ["stock", *["SBX"] * has_sbx, "ours"]})
        ours, stock = results.pop("ours"), results["stock"]
        rates = [f"{result.rate:,.0f}" if result else "" for result in (stock, results.get("SBX"), ours)]
        ratios = (f"{ratio:.1f}" for ratio in (ours.over(stock), min(map(ours.over, results.values()))))
        table.append([name, *rates, *ratios, f"{ours.peak_mib / stock.peak_mib:.2f}"])
    return table


def bonuses_table(inputs: str) -> Table:
    """Each bonus through each interface: steps a second, and the ratio to stock SB3 with none."""
    table = [[inputs, *INTERFACES]]
    with player() as ours, player() as stock:
        for bonus, by_interface in bonus_entries(inputs):
            table.append([f"`{bonus}`"])
            for entry in by_interface.values():
                peers = {} if entry.kind.endswith("Wrapper") else {"stock": replace(entry, kind="stock")}
                own, *rest = race({"ours": entry} | peers, {"ours": ours, "stock": stock}).values()
                table[-1].append(f"{own.rate:,.0f}" + "".join(f" ({own.over(result):.2f})" for result in rest))
    return table


def routes_table(title: str, entry: Entry) -> Table:
    """RND by each route that SB3's users have, beside stock SB3 with no bonus."""
    return side_by_side(title, {label: replace(entry, kind=kind) for kind, label in ROUTES.items()})


def masks_table() -> Table:
    entry = Entry(MASKED, "PPO", "ours", "tile_count")
    entries = {"MaskablePPO, no bonus": replace(entry, kind="MaskablePPO"), "`DualCriticPPO`, `TileCount`": entry}
    return side_by_side("with action masks", entries)


def long_rollout_table() -> Table:
    longer = Entry(ATARI, "PPO", "ours", "rnd", {"n_steps": 10 * ATARI.ppo["n_steps"]}, head_start=0)
    entries = {"stock, no bonus": replace(longer, kind="stock"), "our class": longer}
    return side_by_side("10 times the rollout", entries, turns=1)


def scaling_table(algorithm: str) -> Table:
    task = SHAPES["MountainCar"]
    entry = Entry(task, algorithm, "ours", task.bonus, {"buffer_size": 100_000} if algorithm == "DQN" else {}, 5)
    larger = {"buffer_size": 1_000_000} if algorithm == "DQN" else {"n_steps": 20_480}
    entries = {"as above": entry, "10 times the steps before": replace(entry, head_start=50)}
    return side_by_side(f"{algorithm}, ours", entries | {"10 times the buffer": replace(entry, settings=larger)})


def side_by_side(title: str, entries: dict[str, Entry], turns: int = TURNS) -> Table:
    results = race(entries, turns=turns)
    first, table = next(iter(results.values())), [[title, "steps a second", "ratio", "peak MiB", "ratio"]]
    for label, own in results.items():
        memory = f"{own.peak_mib:.0f}", f"{own.peak_mib / first.peak_mib:.2f}"
        table.append([label, f"{own.rate:,.0f}", f"{own.over(first):.2f}", *memory])
    return table


TABLES: dict[str, Callable[[], Table]] = {
    "default": default_table,
    "ppo": partial(shapes_table, "PPO"),
    "dqn": partial(shapes_table, "DQN"),
    "bonuses": partial(bonuses_table, "MountainCar"),
    "pictures": partial(bonuses_table, "3×64×64 pictures"),
    "rnd-ppo": partial(routes_table, "RND, PPO", Entry(SHAPES["MountainCar"], "PPO", "ours", "rnd")),
    "rnd-dqn": partial(routes_table, "RND, DQN", Entry(SHAPES["MountainCar"], "DQN", "ours", "rnd")),
    "atari": partial(routes_table, "RND, PPO on Atari", Entry(ATARI, "PPO", "ours", "rnd")),
    "masks": masks_table,
    "long-rollout": long_rollout_table,
    "envpool": partial(side_by_side, f"{MINIGRID.env}, `vec_env`", VEC_ENVS, turns=3),
    "scaling-ppo": partial(scaling_table, "PPO"),
    "scaling-dqn": partial(scaling_table, "DQN"),
    "policy": to_policy.table,
    "command": whole_command.table,
}


def publish(name: str, table: Table) -> None:
    """Print the table, and put it under its comment on the page, if it has one there."""
    lines = [f"| {' | '.join(row)} |\n" for row in (table[0], ["---", *["--:"] * (len(table[0]) - 1)], *table[1:])]
    print("".join(lines), flush=True)
    comment = f"<!-- benchmark: {name} -->\n\n"
    page = re.sub(rf"{comment}(\|.*\n)*", lambda _: comment + "".join(lines), PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")


def baseline_entries() -> Iterator[tuple[str, Entry]]:
    """Yield our own contestant of each row, by the name of its table and its row."""
    yield from ((f"default: {name}", entry) for name, entry in default_entries())
    for algorithm in ("PPO", "DQN"):
        yield from ((f"{algorithm.lower()}: {name}", entry) for name, entry in shape_entries(algorithm))
    for table, inputs in zip(("bonuses", "pictures"), INPUTS, strict=True):
        for bonus, by_interface in bonus_entries(inputs):
            yield from ((f"{table}: {bonus}, {name}", entry) for name, entry in by_interface.items())
    yield from ((f"atari: {ROUTES[kind]}", Entry(ATARI, "PPO", kind, "rnd")) for kind in ("callback", "ours"))
    yield from ((f"envpool: {name}", entry) for name, entry in VEC_ENVS.items())


def race_baseline(folder: str, prefixes: list[str]) -> None:
    with player() as ours, player(folder) as theirs:
        for name, entry in baseline_entries():
            if name.startswith(tuple(prefixes or [""])):
                own, other = race({"own": entry, "other": entry}, {"own": ours, "other": theirs}, 3, seconds=2).values()
                print(f"{own.over(other):.2f} {name}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all that the page has if left out")
    parser.add_argument("--baseline", metavar="DIR", help="only print each row's speed over that of another checkout")
    args = parser.parse_args()
    if args.baseline:
        race_baseline(args.baseline, args.tables)
    for name in (
        [] if args.baseline else args.tables or re.findall(r"<!-- benchmark: (\S+) -->", PAGE.read_text("utf-8"))
    ):
        publish(name, TABLES[name]())
