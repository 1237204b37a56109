"""Cutting one large sample into minibatches, which costs less than fetching each."""

from collections.abc import Iterator
from typing import Any

import torch as th


def minibatches(batch_size: int, *columns: Any) -> Iterator[tuple[Any, ...]]:
    """Cut tensors, or dicts of tensors, into consecutive views of ``batch_size`` rows."""
    return zip(*(_split(column, batch_size) for column in columns), strict=True)


def _split(column: Any, size: int) -> Any:
    if isinstance(column, dict):
        return [dict(zip(column, parts, strict=True)) for parts in minibatches(size, *column.values())]
    return column.split(size) if column.shape[0] > size else [column]


def normalized(advantages: th.Tensor, batch_size: int) -> th.Tensor:
    """Give each minibatch mean 0 and deviation 1. As in SB3, a minibatch of one row stays as it is."""
    whole = len(advantages) - len(advantages) % batch_size
    parts = []
    for part in (advantages[:whole].view(-1, batch_size), advantages[None, whole:]):
        if len(part) and part.shape[1] > 1:
            deviation, mean = th.std_mean(part, dim=1, keepdim=True)
            part = (part - mean) / (deviation + 1e-8)
        parts.append(part.flatten())
    return th.cat(parts)
