import multiprocessing

import pytest


@pytest.fixture
def subprocess_method():
    """Fork where there is one: any other way imports torch again in each worker."""
    return "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
