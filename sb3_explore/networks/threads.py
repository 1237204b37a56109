"""Keeping NumPy's matrix products on one thread. On small matrices, further threads only spin and slow other runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

#: OpenBLAS starts no threads for a product this small.
MULTIPLICATIONS_ON_ONE_THREAD = 2**18

_is_limited = False


def one_blas_thread() -> AbstractContextManager[None]:
    """Limit BLAS to one thread in this block. Inside another such block, it costs next to nothing."""
    return nullcontext() if _is_limited else _limited()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _limited() -> Iterator[None]:
    global _is_limited
    with _blas().limit(limits=1):
        _is_limited = True
        try:
            yield
        finally:
            _is_limited = False
