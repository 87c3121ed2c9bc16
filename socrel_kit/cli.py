"""The flags of the three commands. Nothing slow is imported until they have been read."""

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

from socrel_kit.errors import UserError
from socrel_kit.papers import TABLES

Command = Callable[[list[str] | None], None]
ACTIONS = ["plugin", "out", "resume", "table", "eval", "mistakes", "compare", "against", "draw"]
NEEDS = [("mistakes", "eval"), ("mistakes", "out"), ("against", "compare"), ("draw", "compare")]
# The only flags that these actions use.
USED_BY = {
    "compare": {"against", "draw"},
    "eval": {"data", "root", "level", "skip_missing", "device", "set", "plugin", "out", "mistakes"},
}


def command(run: Command) -> Callable[..., None]:
    """A user's mistake ends in a few lines and exit status 2, not in a traceback."""

    @wraps(run)
    def guarded(argv: list[str] | None = None) -> None:
        logging.disable(logging.WARNING)  # the model libraries narrate every download
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            run(argv)
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)

    return guarded


def start(module_name: str, installed_name: str, flags: Callable[[], Namespace]) -> None:
    """Called by a script ahead of its slow imports. If the script is the program itself, and not
    imported by another, this answers --help at once and makes those imports quicker."""
    if module_name == "__main__" or Path(sys.argv[0]).stem == installed_name:
        flags()
        # The libraries make a million lasting objects, which the collector need not keep visiting.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)


def add_data_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", help="toy (the default), pisc, pipa, or a CSV of your own")
    parser.add_argument("--root", metavar="DIR", help="the data's folder (default: data/<name>)")
    parser.add_argument("--level", choices=["fine", "coarse"], help="default: fine")


def add_plugin_flag(parser: ArgumentParser) -> None:
    help = "a Python file that registers a model of your own; see docs/own-model.md"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=help)


def refuse_unused_data_flags(parser: ArgumentParser, given: dict[str, Any]) -> None:
    data = given.get("data", "toy")
    for flag in "root", "skip_missing":
        if data == "toy" and given.get(flag):
            parser.error(f"the toy world does not use --{flag.replace('_', '-')}. Name --data.")
    if data not in ("toy", "pisc", "pipa") and given.get("level") == "coarse":
        parser.error("a table has only its own classes, so it does not use --level coarse")


def refuse_unused_flags(parser: ArgumentParser, given: dict[str, Any]) -> None:
    """A flag that changes nothing would let the user believe that it did."""
    given = {flag: value for flag, value in given.items() if value != []}
    for action in USED_BY.keys() & given.keys():
        if unused := [flag for flag in given if flag not in (action, *USED_BY[action])]:
            names = ", ".join(f"--{flag.replace('_', '-')}" for flag in unused)
            parser.error(f"--{action} does not use {names}")
    if "table" in given and "resume" in given:
        parser.error("--table does not use --resume: repeating the command always goes on")
    if given.keys() & {"eval", "compare", "resume"}:  # the data and the model are the run's
        return
    given = given | dict(item.partition("=")[::2] for item in given.get("set", []))
    refuse_unused_data_flags(parser, given)
    if "plugin" in given and not given.keys() & {"model", "table"}:
        parser.error("--plugin only registers models. Name the one to train with --model")


def train_flags(argv: list[str] | None = None) -> Namespace:
    """The flags that say what to do, and in .settings those that were given for the run."""
    parser = ArgumentParser(
        description="Train a model that tells how the people in a photo are related.",
        argument_default=SUPPRESS,
    )
    add = parser.add_argument
    add("--model", metavar="NAME", help="default: trgat; docs/runs.md lists them all")
    add("--table", choices=TABLES, metavar="NAME", help=f"every row of {', '.join(TABLES)}")
    add_data_flags(parser)
    help = "of the model, never of the data; several give a run each"
    add("--seed", type=int, nargs="+", action="extend", metavar="N", help=help)
    add("--skip-missing", action="store_true", help="leave out the photos that are not there")
    add(
        "--preset",
        choices=["paper", "laptop"],
        help="default: paper on CUDA, but for the toy world",
    )
    add("--epochs", type=int, metavar="N")
    add("--device", metavar="D", help="default: cuda, then mps, then cpu")
    add("--set", nargs="+", action="extend", metavar="KEY=VALUE", help="see docs/runs.md")
    add_plugin_flag(parser)
    add("--out", metavar="RUN", help="default: runs/<model>-<data>; with --eval, where to write")
    add("--resume", action="store_true", help="continue the run in --out")
    add("--eval", metavar="RUN", help="score a stored run on a test split")
    help = "with --eval: draw the N test pairs that were most confidently wrong"
    add("--mistakes", type=positive, metavar="N", help=help)
    add("--compare", metavar="DIR", help="print a table of the finished runs below a folder")
    add("--against", metavar="NAME", help="with --compare: each row's difference from this one")
    add("--draw", metavar="OUT.png", help="with --compare: plot it")
    settings = vars(parser.parse_args(argv))
    if len(settings.keys() & {"table", "eval", "compare"}) > 1:
        parser.error("give only one of --table, --eval and --compare")
    for flag, needed in NEEDS:
        if flag in settings and needed not in settings:
            parser.error(f"--{flag} needs --{needed}")
    refuse_unused_flags(parser, settings)
    actions = {key: settings.pop(key, None) for key in ACTIONS}
    actions["seeds"] = None
    if len(settings.get("seed", [])) > 1:
        actions["seeds"] = settings.pop("seed")
    elif "seed" in settings:
        [settings["seed"]] = settings["seed"]
    flags = dict(settings)
    for item in settings.pop("set", []):
        key, equals, value = item.partition("=")
        if not equals:
            parser.error(f"--set {item}: write KEY=VALUE, as in --set lr=0.001")
        if key.strip() in flags and str(flags[key.strip()]).lower() != value.strip().lower():
            parser.error(f"{key.strip()} is given both as a flag and with --set. Give it once.")
        settings[key.strip()] = value.strip()
    if actions["seeds"] and "seed" in settings:
        parser.error("give the seed once, with --seed")
    return Namespace(settings=settings, **actions)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("give 1 or more")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError("give a number from 0 to 1")
    return float(text)


def add_people_flags(parser: ArgumentParser) -> None:
    who = parser.add_mutually_exclusive_group()
    help = "of the people found, leave out those under this share of the largest one's size"
    who.add_argument("--min-size", type=share, metavar="SHARE", help=help)
    help = "keep all the people found"
    who.add_argument("--everyone", dest="min_size", action="store_const", const=0.0, help=help)


def data_flags(argv: list[str] | None = None) -> Namespace:
    parser = ArgumentParser(description="Check a dataset, start one, or fetch what is needed.")
    actions = parser.add_subparsers(dest="action", required=True)
    check = actions.add_parser("check", help="count a dataset's pairs and list its mistakes")
    add_data_flags(check)
    check.add_argument("--json", action="store_true")
    check.set_defaults(data="toy", level="fine")
    download = actions.add_parser("download", help="fetch pretrained weights and example photos")
    download.add_argument("--data", choices=["pisc"], help="fetch and unpack this dataset instead")
    download.add_argument("--root", metavar="DIR", help="the data's folder (default: data/pisc)")
    label = actions.add_parser("label", help="write a table of a folder's pairs, to be labelled")
    label.add_argument("photos", metavar="PHOTOS", help="a folder")
    label.add_argument("--out", metavar="PAIRS.csv", default="pairs.csv")
    add_people_flags(label)
    args = parser.parse_args(argv)
    if args.action == "check":
        refuse_unused_data_flags(check, vars(args))
    return args


def predict_flags(argv: list[str] | None = None) -> Namespace:
    parser = ArgumentParser(description="Tell how the people in a photo are related.")
    add = parser.add_argument
    help = "a trained model's name (default: socrel-pisc), a run folder, or clip-zeroshot"
    add("run", nargs="?", metavar="RUN", help=help)
    add("photo", metavar="PHOTO", help="a photo, a folder of photos, or an example's name")
    add("--box", nargs="+", action="extend", metavar="X1,Y1,X2,Y2", help="default: find the people")
    add_people_flags(parser)
    add("--pairs", action="store_true", help="list every pair, as well as the groups")
    add("--json", action="store_true", help="for a folder, one line for each photo")
    add("--draw", metavar="OUT.png", help="draw the photo and its groups; for a folder, a folder")
    add("--classes", nargs="+", metavar="NAME", help="for clip-zeroshot (default: PISC's six)")
    add("--device", default="auto", metavar="D")
    add_plugin_flag(parser)
    # argparse would take the box -5,0,90,200 for a flag, but not with a space before it.
    words = sys.argv[1:] if argv is None else argv
    return parser.parse_intermixed_args(
        [f" {w}" if w[:1] == "-" and w[1:2].isdigit() else w for w in words]
    )
