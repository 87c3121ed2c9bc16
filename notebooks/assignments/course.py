"""The lecturer's commands. docs/teaching.md is the guide.

    python notebooks/assignments/course.py make 3 assignment3/
    python notebooks/assignments/course.py answers 3
    python notebooks/assignments/course.py grade 3 submissions/ marks/
    python notebooks/assignments/course.py gradescope 3 autograder3.zip
    python notebooks/assignments/course.py slides slides/

Grading runs the students' code with your rights. It is not a sandbox.
"""

import argparse
import secrets
import sys
import textwrap
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parents[1]), str(HERE.parent / "lesson")]

import grading
import handouts
from catalogue import ASSIGNMENTS, Paper, by_hand
from marking import named

from socrel_kit.util import flags
from socrel_kit.util.errors import UserError, note

SEED_FILE = Path("course-seed.txt")


def seed_of(given: int | None, may_draw: bool) -> int:
    """A seed that students could guess would give them the answers, so the default is drawn."""
    if given is not None:
        return given
    if not SEED_FILE.exists():
        if not may_draw:
            raise UserError(f"give --seed, or run this where `make` left {SEED_FILE}.")
        SEED_FILE.write_text(f"{secrets.randbelow(10**6)}\n")
        note(f"this class's seed is in {SEED_FILE.resolve()}. Keep it, and keep it from students.")
    try:
        return int(SEED_FILE.read_text(encoding="utf-8-sig"))
    except ValueError:
        raise UserError(f"{SEED_FILE} should hold one whole number.") from None


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    actions = parser.add_subparsers(dest="action", required=True)
    for action, paths, help in [
        ("make", ["folder"], "write a handout"),
        ("answers", [], "print this class's references"),
        ("grade", ["submissions", "out"], "grade a folder of folders, zips or .py files"),
        ("gradescope", ["zip"], "write the autograder's zip"),
    ]:
        sub = actions.add_parser(action, help=help)
        sub.add_argument("number", type=int, choices=ASSIGNMENTS)
        for name in paths:
            sub.add_argument(name, type=Path)
        sub.add_argument("--seed", type=int, help=f"picks the variants (default: {SEED_FILE})")
        if action.startswith("grade"):
            sub.add_argument(
                "--seconds", type=float, default=30, help="the limit for each function"
            )
    actions.add_parser("slides", help="make slides of the notebooks").add_argument(
        "folder", type=Path
    )
    args = parser.parse_args(argv)
    if not getattr(args, "seconds", 1) > 0:
        parser.error("--seconds must be above 0")
    return args


@flags.command
def main(argv: list[str] | None) -> None:
    args = parse(argv)
    if args.action == "slides":
        import slides  # slow to import, and needed only here

        return slides.write(args.folder)
    paper = Paper(args.number, seed_of(args.seed, may_draw=args.action == "make"))
    if args.action == "make":
        handouts.make(paper, args.folder)
        print(f"{args.folder} holds paper {paper.stamp}. Zip it, and hand it out.")
    elif args.action == "answers":
        task, answer = by_hand(paper)
        print(paper.references())
        print(
            textwrap.indent(f"The case by hand:\n{named(task.name, answer)}", "# ", lambda _: True)
        )
    elif args.action == "grade":
        grading.grade(paper, args.submissions, args.out, args.seconds)
    else:
        handouts.autograder(paper, args.zip, args.seconds)
        print(f"{args.zip} grades paper {paper.stamp}. Upload it to Gradescope.")


if __name__ == "__main__":
    main()
