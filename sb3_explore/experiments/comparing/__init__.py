"""Several bonuses, algorithms and tasks over several seeds: the runs, their statistics and their figure."""
