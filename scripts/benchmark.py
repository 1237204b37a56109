"""Speed and memory beside stock SB3, SBX and RLeXplore: tox -e benchmark [-- SECTION ...]

Each contestant lives in a process of its own, on one thread. They take turns, and a figure is the median over the
turns of CPU time, so that a busy machine slows all of them alike.
"""

import argparse
import math
import os
from collections.abc import Iterable
from dataclasses import replace

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

from benchmarks import to_policy, whole_command
from benchmarks.contestants import Entry
from benchmarks.race import TURNS, player, race
from benchmarks.tasks import ATARI, FOR_SAC, INPUTS, MINIGRID, SHAPES

INTERFACES = {
    "`BonusDQN`": ("DQN", "ours"),
    "`DualCriticPPO`": ("PPO", "ours"),
    "callback, DQN": ("DQN", "callback"),
    "callback, PPO": ("PPO", "callback"),
    "`BonusWrapper`": ("PPO", "BonusWrapper"),
    "`VecBonusWrapper`": ("PPO", "VecBonusWrapper"),
}
ROUTES = {"stock": "stock, no bonus", "RLeXplore": "RLeXplore", "callback": "`BonusCallback`", "ours": "our class"}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title: str, columns: Iterable[str]) -> None:
    print()
    print_row(title, *(columns := list(columns)))
    print("|---|" + "--:|" * len(columns))


def shapes(args: argparse.Namespace) -> None:
    """Our algorithms with a bonus, beside the peers with none."""
    for algorithm in ("PPO", "DQN"):
        print_header(algorithm, ["stock", "SBX", "ours", "over stock", "over the fastest peer", "memory over stock"])
        for name, task in SHAPES.items():
            if algorithm not in task.algorithms:
                continue
            has_sbx = task.policy == "MlpPolicy" and "one-hot" not in name
            kinds = ["stock", *["SBX"] * has_sbx, "ours"]
            results = race({kind: Entry(task, algorithm, kind, task.bonus) for kind in kinds})
            ours, stock = results.pop("ours"), results["stock"]
            rates = [f"{result.rate:,.0f}" if result else "" for result in (stock, results.get("SBX"), ours)]
            ratios = ours.over(stock), min(map(ours.over, results.values()))
            print_row(name, *rates, *(f"{ratio:.1f}" for ratio in ratios), f"{ours.peak_mib / stock.peak_mib:.2f}")


def default(args: argparse.Namespace) -> None:
    """The default bonus, beside stock SB3 with none."""
    print_header("`TileCount`", ["stock", "ours", "over stock", "with `NovelD`, over stock"])
    rows = [(algorithm, name, SHAPES[name]) for algorithm in ("PPO", "DQN") for name in list(SHAPES)[:3]]
    for algorithm, name, task in [*rows, *(("SAC", name, task) for name, task in FOR_SAC.items())]:
        turns = math.ceil(1024 / task.steps)  # until replay is past its first rows
        entries = {bonus: Entry(task, algorithm, "ours", bonus, head_start=turns) for bonus in ("tile_count", "noveld")}
        stock, ours, noveld = race({"stock": Entry(task, algorithm, "stock")} | entries).values()
        rates = (f"{result.rate:,.0f}" for result in (stock, ours))
        print_row(f"{algorithm}, {name}", *rates, f"{ours.over(stock):.1f}", f"{noveld.over(stock):.1f}")


def envpool(args: argparse.Namespace) -> None:
    entries = {
        f"`{kind}`": Entry(MINIGRID, "PPO", "train", settings={"vec_env": kind}) for kind in ("dummy", "envpool")
    }
    compare(f"{MINIGRID.env}, `vec_env`", entries)


def bonuses(args: argparse.Namespace) -> None:
    """Each bonus through each interface: steps a second, and the ratio to stock SB3 with none, or to the baseline."""
    from sb3_explore.bonuses import BONUSES

    with player() as ours, player(args.baseline) as other:
        for name, task in INPUTS.items():
            print_header(name, INTERFACES)
            for bonus in BONUSES:
                cells = []
                for algorithm, kind in INTERFACES.values():
                    entries = {"ours": (entry := Entry(task, algorithm, kind, bonus))}
                    if args.baseline or not kind.endswith("Wrapper"):
                        entries["other"] = entry if args.baseline else replace(entry, kind="stock")
                    own, *rest = race(entries, {"ours": ours, "other": other}).values()
                    cells.append(f"{own.rate:,.0f}" + "".join(f" ({own.over(result):.2f})" for result in rest))
                print_row(f"`{bonus}`", *cells)


def atari(args: argparse.Namespace) -> None:
    """RND on frames by each route, and ours with ten times the rollout."""
    compare("RND, PPO on Atari", {label: Entry(ATARI, "PPO", kind, "rnd") for kind, label in ROUTES.items()})
    longer = Entry(ATARI, "PPO", "ours", "rnd", {"n_steps": 10 * ATARI.ppo["n_steps"]}, head_start=0)
    compare("10 times the rollout", {"stock, no bonus": replace(longer, kind="stock"), "our class": longer}, turns=1)


def rnd(args: argparse.Namespace) -> None:
    """RND by each route that SB3's users have, beside stock SB3 with no bonus."""
    for algorithm in ("PPO", "DQN"):
        compare(
            f"RND, {algorithm}",
            {label: Entry(SHAPES["MountainCar"], algorithm, kind, "rnd") for kind, label in ROUTES.items()},
        )


def scaling(args: argparse.Namespace) -> None:
    task = SHAPES["MountainCar"]
    for algorithm in ("PPO", "DQN"):
        entry = Entry(task, algorithm, "ours", task.bonus, {"buffer_size": 100_000} if algorithm == "DQN" else {}, 5)
        larger = {"buffer_size": 1_000_000} if algorithm == "DQN" else {"n_steps": 20_480}
        entries = {"as above": entry, "10 times the steps before": replace(entry, head_start=50)}
        compare(f"{algorithm}, ours", entries | {"10 times the buffer": replace(entry, settings=larger)})


def compare(title: str, entries: dict[str, Entry], turns: int = TURNS) -> None:
    results = race(entries, turns=turns)
    first = next(iter(results.values()))
    print_header(title, ["steps a second", "ratio", "peak MiB", "ratio"])
    for label, own in results.items():
        memory = f"{own.peak_mib:.0f}", f"{own.peak_mib / first.peak_mib:.2f}"
        print_row(label, f"{own.rate:,.0f}", f"{own.over(first):.2f}", *memory)


SECTIONS = {
    "default": default,
    "envpool": envpool,
    "shapes": shapes,
    "bonuses": bonuses,
    "rnd": rnd,
    "atari": atari,
    "scaling": scaling,
}
SECTIONS |= {"policy": lambda _: to_policy.report(), "command": lambda _: whole_command.report()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all if left out")
    parser.add_argument("--baseline", metavar="DIR", help="another checkout, which the bonuses are timed beside")
    args = parser.parse_args()
    for section in args.sections or SECTIONS:
        SECTIONS[section](args)
