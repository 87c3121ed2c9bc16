"""Tiny models and data, so that most tests take a moment."""

import json
import os
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import TINY_CLIP

from socrel_kit import models
from socrel_kit.words import word_lists


@pytest.fixture(scope="session", autouse=True)
def tiny_world(tmp_path_factory):
    """A cache of the tests' own, a CLIP small enough to be random, and short word lists."""
    folder = tmp_path_factory.mktemp("session")
    (folder / "tiny.json").write_text(json.dumps(TINY_CLIP))
    open_clip.add_model_config(folder / "tiny.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOCREL_CACHE", str(folder / "cache"))
        patch.setattr(
            models, "word_lists", lambda full: {k: v[:12] for k, v in word_lists(full).items()}
        )
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def whole_word_lists(monkeypatch):
    monkeypatch.setattr(models, "word_lists", word_lists)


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
