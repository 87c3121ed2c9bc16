"""Mistakes that a user can fix. The scripts print them and exit with status 2."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """Its message names the file, the cause and the remedy."""


def raise_problems(problems: Sequence[str], limit: int = 40) -> None:
    """Report all the problems in one error, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        more = [f"... and {len(problems) - limit} more"] if len(problems) > limit else []
        raise UserError("\n  ".join([f"{len(problems)} problems:", *problems[:limit], *more]))


def note(text: str) -> None:
    """A warning. It goes to standard error, so that the output of --json stays valid."""
    print(f"note: {text}", file=sys.stderr, flush=True)


def suggest(word: str, options: Iterable[str]) -> str:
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
