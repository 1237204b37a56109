"""The figures of a run, and comparisons between runs."""
