"""An edit to the code changes its hash, and an edit to a comment or a docstring does not."""

import sys

import pytest

from socrel_kit.util.hashing import code_hash

SOURCE = """
import enum, functools, types, torch
from dataclasses import dataclass

@dataclass
class Options:
    gain: float = 1.5

class Kind(enum.Enum):
    ONE = 11

K, OPTIONS, TABLE = 2, Options(gain=2.5), {"a": [torch.tensor([3.5]), torch.tanh]}
SPACE, LOSS = types.SimpleNamespace(z=6), torch.nn.CrossEntropyLoss(label_smoothing=0.25)

@functools.cache
def helper(x, shift=7):
    return x + shift

class Base:
    WIDTH = 8

class Model(Base):
    @torch.no_grad()
    def forward(self, x):
        import neighbour
        x = LOSS(x.sum(dim=9), SPACE.z) * Kind.ONE.value * neighbour.FACTOR
        return K * helper(x) * OPTIONS.gain * TABLE["a"][0]

def unused():
    return 10
"""


@pytest.fixture
def hash_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def hash_of(source, neighbour="FACTOR = 4"):
        (tmp_path / "neighbour.py").write_text(neighbour)
        exec(source, scope := {"__name__": "__main__"})
        found = code_hash([scope["Model"]])
        del sys.modules["neighbour"]
        return found

    return hash_of


@pytest.mark.parametrize(
    ("old", "new"),
    [("= 2,", "= 2.0,"), ("2.5", "2.6"), ("3.5", "3.6"), ("tanh", "relu"), ("z=6", "z=5"),
     ("0.25", "0.2"), ("=7", "=6"), ("x + shift", "x - shift"), ("= 8", "= 9"), ("dim=", "axis="),
     ("= 11", "= 12"), ("K * helper", "K / helper")],
)  # fmt: skip
def test_an_edit_counts(old, new, hash_of):
    assert hash_of(SOURCE.replace(old, new)) != hash_of(SOURCE)


def test_a_constant_in_a_file_that_it_imports_counts(hash_of):
    assert hash_of(SOURCE, "FACTOR = 5") != hash_of(SOURCE) == hash_of(SOURCE, "FACTOR = 4  # why")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(self, x):\n", '(self, x):\n        """A docstring."""\n'),
        ("(Base):\n", '(Base):\n    """A docstring."""\n\n    # A comment.\n'),
        ("shift=7):\n", 'shift=7):\n    """A docstring."""\n'),
        ("return 10", "return 11"),
    ],
)
def test_prose_and_unused_code_do_not_count(old, new, hash_of):
    assert old in SOURCE and hash_of(SOURCE.replace(old, new)) == hash_of(SOURCE)
