"""The flags of the three commands. Nothing slow is imported until they have been parsed."""

import atexit
import gc
import io
import logging
import os
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from socrel_kit.util.errors import UserError

ACTIONS = ["plugin", "out", "resume", "table", "eval", "mistakes", "compare", "against", "draw"]
ACTIONS += ["split"]
NEEDS = [("mistakes", "eval"), ("mistakes", "out"), ("against", "compare"), ("draw", "compare")]
NEEDS += [("split", "compare")]
DATA_FLAGS = {"data", "root", "level", "skip_missing", "device", "set", "plugin", "out"}
USED_BY = {  # the only flags that these actions use
    "compare": {"against", "draw", "split", "out"},
    "eval": DATA_FLAGS | {"mistakes"},
    "table": DATA_FLAGS | {"model", "seed", "preset", "epochs", "limit"},
}
PLUGIN_HELP = "a Python file that registers a model of your own; see docs/own-model.md"


def command(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """A user's mistake ends in a short message and exit status 2, not in a traceback."""

    @wraps(main)
    def wrapper(argv: list[str] | None = None) -> None:
        logging.disable(logging.WARNING)  # the model libraries log every download
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            main(argv)
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)

    return wrapper


def parse_early(module_name: str, installed_name: str, parse: Callable[[], Namespace]) -> None:
    """A script calls this before its slow imports, so that --help and mistakes answer at once."""
    if module_name == "__main__" or Path(sys.argv[0]).stem == installed_name:
        parse()
        # The libraries make a million lasting objects, which the collector need not keep visiting.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("give 1 or more")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError("give a number from 0 to 1")
    return float(text)


def add_data_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", help="toy (the default), pisc, pipa, or a CSV of your own")
    parser.add_argument("--root", metavar="DIR", help="the data's folder (default: data/<name>)")
    parser.add_argument("--level", choices=["fine", "coarse"], help="default: fine")


def check_data_flags(parser: ArgumentParser, given: dict[str, Any]) -> None:
    data = given.get("data", "toy")
    for flag in "root", "skip_missing":
        if data == "toy" and given.get(flag):
            parser.error(f"the toy world does not use --{flag.replace('_', '-')}. Name --data.")
    if data not in ("toy", "pisc", "pipa") and given.get("level") == "coarse":
        parser.error("a table has only its own classes, so it does not use --level coarse")


def add_people_flags(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    help = "of the people found, leave out those under this fraction of the largest one's size"
    group.add_argument("--min-size", type=fraction, metavar="SHARE", help=help)
    help = "keep all the people found"
    group.add_argument("--everyone", dest="min_size", action="store_const", const=0.0, help=help)


def train_flags(argv: list[str] | None = None) -> Namespace:
    """The flags that say what to do and, in .settings, those that were given for the run."""
    description = "Train a model that tells how the people in a photo are related."
    parser = ArgumentParser(description=description, argument_default=SUPPRESS)
    add = parser.add_argument
    add("--model", metavar="NAME", help="default: trgat; docs/runs.md lists them all")
    add("--init", metavar="NAME|RUN", help="start from a trained model, such as socrel-pisc")
    add("--table", metavar="NAME", help="train every row of a paper's table, such as trgat-2")
    add_data_flags(parser)
    help = "of the model, never of the data; several give a run each"
    add("--seed", type=int, nargs="+", action="extend", metavar="N", help=help)
    add("--skip-missing", action="store_true", help="leave out the photos that are not there")
    add("--limit", type=positive, metavar="N", help="train on at most N photos")
    add("--preset", choices=["paper", "laptop"], help="default: paper for real data on CUDA")
    add("--epochs", type=int, metavar="N")
    add("--device", metavar="D", help="default: cuda, then mps, then cpu")
    add("--set", nargs="+", action="extend", metavar="KEY=VALUE", help="see docs/runs.md")
    add("--plugin", action="append", metavar="FILE", help=PLUGIN_HELP)
    help = (
        "default: runs/<model>-<data>; with --eval, a folder; with --compare, a .md, .csv or .tex"
    )
    add("--out", metavar="PATH", help=help)
    add("--resume", action="store_true", help="continue the run in --out")
    add("--eval", metavar="RUN", help="score a stored run on a test split")
    add("--mistakes", type=positive, metavar="N", help="with --eval: draw the N worst mistakes")
    add("--compare", metavar="DIR", help="print a table of the finished runs below a folder")
    add("--against", metavar="NAME", help="with --compare: each row's difference from this one")
    add("--split", choices=["val", "test"], help="with --compare: choose on val (default: test)")
    add("--draw", metavar="OUT.png", help="with --compare: plot it")
    given = vars(parser.parse_args(argv))
    for action in USED_BY.keys() & given.keys():
        if unused := [flag for flag in given if flag not in (action, *USED_BY[action])]:
            parser.error(f"--{action} does not use --{', --'.join(unused).replace('_', '-')}")
    for flag, needed in NEEDS:
        if flag in given and needed not in given:
            parser.error(f"--{flag} needs --{needed}")

    args = Namespace(**{key: given.pop(key, None) for key in ACTIONS}, seeds=None)
    if len(given.get("seed", [])) > 1:
        args.seeds = given.pop("seed")
    elif "seed" in given:
        [given["seed"]] = given["seed"]
    items = given.pop("set", [])
    args.settings = dict(given)
    for item in items:
        key, equals, value = map(str.strip, item.partition("="))
        if not equals:
            parser.error(f"--set {item}: write KEY=VALUE, as in --set lr=0.001")
        if str(given.get(key, value)).lower() != value.lower() or (args.seeds and key == "seed"):
            parser.error(f"{key} is given both as a flag and with --set. Give it once.")
        args.settings[key] = value
    if not (args.eval or args.compare or args.resume):  # which take the data from the run
        check_data_flags(parser, args.settings)
        if args.settings.get("init") and (args.table or "data" not in args.settings):
            parser.error("--init trains one model further on your data. Name that with --data")
        if args.plugin and not args.table and not args.settings.keys() & {"model", "init"}:
            parser.error("--plugin only registers models. Name the one to train with --model")
    return args


def data_flags(argv: list[str] | None = None) -> Namespace:
    parser = ArgumentParser(description="Check a dataset, start one, or fetch what is needed.")
    actions = parser.add_subparsers(dest="action", required=True)
    check = actions.add_parser("check", help="count a dataset's pairs and list its mistakes")
    add_data_flags(check)
    check.add_argument("--json", action="store_true")
    check.set_defaults(data="toy", level="fine")
    download = actions.add_parser("download", help="fetch pretrained weights and example photos")
    download.add_argument("--data", choices=["pisc", "pipa"], help="fetch this dataset instead")
    help = "only the boxes and labels, a few megabytes, which are all that trgat-boxes needs"
    download.add_argument("--annotations-only", action="store_true", help=help)
    download.add_argument("--root", metavar="DIR", help="the data's folder (default: data/<name>)")
    label = actions.add_parser("label", help="write a table of a folder's pairs, to be labelled")
    label.add_argument("photos", metavar="PHOTOS", help="a folder")
    label.add_argument("--out", metavar="PAIRS.csv", default="pairs.csv")
    add_people_flags(label)
    args = parser.parse_args(argv)
    if args.action == "check":
        check_data_flags(check, vars(args))
    return args


def predict_flags(argv: list[str] | None = None) -> Namespace:
    parser = ArgumentParser(
        usage="%(prog)s [RUN] PHOTO [PHOTO ...] [options]",
        description="Tell how the people in a photo are related.",
    )
    add = parser.add_argument
    help = (
        "photos, folders of photos, or examples' names. Before them may come the model: a trained "
        "model's name (default: socrel-pisc), a run folder, or clip-zeroshot"
    )
    add("names", nargs="+", metavar="PHOTO", help=help)
    add("--csv", metavar="PAIRS.csv", help="write one table of all the pairs; repeat it to go on")
    help = "the probability under which an answer is called unsure (default: 0.6)"
    add("--threshold", type=fraction, metavar="P", help=help)
    add("--box", nargs="+", action="extend", metavar="X1,Y1,X2,Y2", help="default: find the people")
    add_people_flags(parser)
    add("--pairs", action="store_true", help="list every pair, as well as the groups")
    add("--json", action="store_true", help="for several photos, one line for each photo")
    add("--draw", metavar="OUT.png", help="draw the photo and its groups; for several, a folder")
    add("--classes", nargs="+", metavar="NAME", help="for clip-zeroshot (default: PISC's six)")
    add("--device", default="auto", metavar="D")
    add("--plugin", action="append", metavar="FILE", help=PLUGIN_HELP)
    # argparse would take the box -5,0,90,200 for a flag, but not with a space before it.
    words = sys.argv[1:] if argv is None else argv
    words = [f" {word}" if word[:1] == "-" and word[1:2].isdigit() else word for word in words]
    return parser.parse_intermixed_args(words)
