"""The parts of scripts/benchmark.py. Each imports its libraries late, so that a process holds only its own."""
