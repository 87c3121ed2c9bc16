"""Mistakes that a user can mend. The scripts print them and exit with status 2."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """The message names the file, the cause and the remedy."""


def refuse(problems: Sequence[str], most: int = 40) -> None:
    """Report all the problems in one message, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        more = [f"... and {len(problems) - most} more"] if len(problems) > most else []
        raise UserError("\n  ".join([f"{len(problems)} problems:", *problems[:most], *more]))


def note(text: str) -> None:
    """Something to know that stops nothing. It goes to standard error, so --json stays clean."""
    print(f"note: {text}", file=sys.stderr, flush=True)


def nearest(word: str, options: Iterable[str]) -> str:
    close = get_close_matches(word.lower(), list(options), n=1, cutoff=0.5)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(options)}."


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Turn a failure to fetch pretrained weights into advice."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"could not download or load {name}: {str(error).strip().splitlines()[0][:200]}\n"
            "To use a local copy, run the same command once on a machine that reaches "
            "huggingface.co,\ncopy its ~/.cache/huggingface/hub folder here, and set "
            "HF_HUB_CACHE to that folder and HF_HUB_OFFLINE=1."
        ) from error
