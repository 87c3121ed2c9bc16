"""A flag is never silently ignored."""

import pytest
from helpers import refused

import data_prep
import predict
import train

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


@pytest.mark.parametrize(
    ("main", "words", "cause"),
    [
        (train.main, "--compare . --epochs 3 --data pisc", "does not use --epochs, --data"),
        (train.main, "--compare . --limit 9", "does not use --limit"),
        (train.main, "--compare . --set lr=1", "does not use --set"),
        (train.main, "--eval R --resume", "does not use --resume"),
        (train.main, "--eval R --epochs 1 --seed 0", "does not use --epochs, --seed"),
        (train.main, "--table trgat-3 --resume", "does not use --resume"),
        (train.main, "--root photos", "toy world does not use --root"),
        (train.main, "--data good.csv --level coarse", "does not use --level"),
        (train.main, "--plugin mine.py", "with --model"),
        (train.main, "--epochs 2 --set epochs=3", "Give it once"),
        (data_prep.main, "check --root photos", "does not use --root"),
        (data_prep.main, "check --seed 1", "--seed"),
        (predict.main, "R p0.png --everyone --box 1,1,90,90", "nobody is detected"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(main, words, cause, capsys):
    assert cause in refused(capsys, main, *words.split())
