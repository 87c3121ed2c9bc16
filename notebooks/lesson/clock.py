"""Progress for work that has no steps to count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """Show the time that has passed, once it is long enough to wonder about."""
    done = threading.Event()

    def tick() -> None:
        if done.wait(3):
            return
        with tqdm(desc=what, bar_format="{desc}: {elapsed}") as bar:
            while not done.wait(1):
                bar.refresh()

    clock = threading.Thread(target=tick)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()
