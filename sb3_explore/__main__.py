"""``python -m sb3_explore`` is the ``sb3-explore`` command."""

from sb3_explore.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
