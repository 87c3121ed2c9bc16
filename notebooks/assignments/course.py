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
sys.path += [str(HERE.parents[1]), str(HERE.parent)]

import grading
import handouts
from catalogue import ASSIGNMENTS
from lesson import cells

from socrel_kit.util import flags
from socrel_kit.util.errors import UserError, note

SEED_FILE = Path("course-seed.txt")


def seed_of(given: int | None) -> int:
    """It draws the inputs. It is kept, so that grading again gives the same marks."""
    if given is not None:
        return given
    if not SEED_FILE.exists():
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
        ("answers", [], "print the references"),
        ("grade", ["submissions", "out"], "grade a folder or a zip of submissions"),
        ("gradescope", ["zip"], "write the autograder's zip"),
    ]:
        sub = actions.add_parser(action, help=help)
        sub.add_argument("number", type=int, choices=ASSIGNMENTS)
        for name in paths:
            sub.add_argument(name, type=Path)
        sub.add_argument("--seed", type=int, help=f"draws the inputs (default: {SEED_FILE})")
        if action.startswith("grade"):
            sub.add_argument("--seconds", type=float, default=30, help="the limit for each task")
    sub = actions.add_parser("slides", help="run the solved lessons, and make slides of them")
    sub.add_argument("folder", type=Path)
    sub.add_argument("lessons", nargs="*", help="such as 6 7 lab_a (default: all)")
    args = parser.parse_args(argv)
    if not getattr(args, "seconds", 1) > 0:
        parser.error("--seconds must be above 0")
    return args


@flags.command
def main(argv: list[str] | None) -> None:
    args = parse(argv)
    if args.action == "slides":
        import slides  # slow to import, and needed only here

        return slides.write(args.folder, args.lessons)
    assignment = ASSIGNMENTS[args.number]
    if args.action == "answers":
        print(assignment.answers())
        for cell in cells.code_cells(cells.read(assignment.template)):
            if cells.SOLUTION.search(cell.source):
                solved = f"A cell of the experiment, solved:\n\n{cell.source}\n"
                print(textwrap.indent(solved, "# "))
    elif args.action == "make":
        handouts.make(assignment, seed_of(args.seed), args.folder)
        print(f"{args.folder} holds assignment {args.number}. Zip it, and hand it out.")
    elif args.action == "grade":
        grading.grade(assignment, seed_of(args.seed), args.submissions, args.out, args.seconds)
    else:
        handouts.autograder(assignment, seed_of(args.seed), args.zip, args.seconds)
        print(f"{args.zip} grades assignment {args.number}. Upload it to Gradescope.")


if __name__ == "__main__":
    main()
