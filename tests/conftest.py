"""Tiny models and data, so that most tests take a moment."""

import json
import os
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import TINY_CLIP, short_corpora
from photo_folder import GOOD, fit, picture, table

from socrel_kit import models
from socrel_kit.pretrained import zoo
from socrel_kit.pretrained.corpora import load_corpora


@pytest.fixture(scope="session", autouse=True)
def tiny_world(tmp_path_factory):
    """A cache of the tests' own, a CLIP small enough to be random, and short corpora."""
    folder = tmp_path_factory.mktemp("session")
    (folder / "tiny.json").write_text(json.dumps(TINY_CLIP))
    open_clip.add_model_config(folder / "tiny.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOCREL_CACHE", str(folder / "cache"))
        patch.setattr(zoo, "load_corpora", short_corpora)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def whole_corpora(monkeypatch):
    monkeypatch.setattr(zoo, "load_corpora", load_corpora)


@pytest.fixture
def registry():
    """Forget the models that a test registers."""
    before = dict(models.MODELS)
    yield
    models.MODELS.clear()
    models.MODELS.update(before)


@pytest.fixture(scope="session")
def real():
    if "SOCREL_TEST_DATA" not in os.environ:
        pytest.skip("needs the real annotations: set SOCREL_TEST_DATA (see docs/development.md)")
    return Path(os.environ["SOCREL_TEST_DATA"])


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory, tiny_world):
    """Eight photos, good.csv, and the run R trained on them."""
    folder = tmp_path_factory.mktemp("cases")
    for n in range(8):
        picture(n).save(folder / f"p{n}.png")
    fit(table(folder / "good.csv", GOOD), folder / "R")
    return folder


@pytest.fixture
def in_a_photo_folder(photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(photo_folder, tmp_path / "copy"))
