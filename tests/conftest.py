import os

import torch as th
from hypothesis import settings

# The networks are tiny: more threads only fight the other test workers. Subprocesses inherit the variable.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
