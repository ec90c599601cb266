"""Two launches that stay loaded and take turns, so that both meet the same noise."""

from collections.abc import Generator
from contextlib import closing
from itertools import cycle

Steps = Generator[None, None, None]


def take_turns(first: Steps, second: Steps, steps: int) -> None:
    """Take two jobs through their steps in ABBA order. If one fails, the other goes on alone.

    The first ends last, since it holds the device's settings for both.
    """
    with closing(first), closing(second):
        orders = cycle([(first, second), (second, first)])
        for _ in range(steps):
            for job in next(orders):
                next(job, None)
        for job in (second, first):
            next(job, None)
