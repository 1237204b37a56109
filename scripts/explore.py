"""``sb3-explore train`` as a plain script: python scripts/explore.py --algorithm PPO --exploration rnd --seed 1"""

import sys

from sb3_explore.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
