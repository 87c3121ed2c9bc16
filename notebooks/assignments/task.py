"""What a task is: a function whose text and reference have slots, which a class's seed fills."""

import random
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product

import torch
import torch.nn.functional as F

LESSON = "lesson"  # the option that the lessons and the library have. It is only ever practice.
Choice = dict[str, str]  # an option's name for each slot


class Numbers:
    """Seeded inputs. They have few digits and no ties, so that a failing case can be read."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)

    def __call__(self, *shape: int, steps: int = 40) -> torch.Tensor:
        """Different numbers between -2 and 2."""
        count = torch.Size(shape).numel()
        steps = max(steps, 10 ** len(str(count)) * 4 // 10, count)
        picked = torch.tensor(self.random.sample(range(steps), count))
        return (4 * picked / steps - 2).view(shape)

    def whole(self, low: int, high: int, count: int) -> torch.Tensor:
        return torch.tensor([self.random.randint(low, high) for _ in range(count)]).long()

    def weights(self, allowed: torch.Tensor, heads: int) -> torch.Tensor:
        """Attention weights between 0.1 and 0.9, with a last axis for the heads."""
        tenths = self.whole(1, 9, allowed.numel() * heads).view(*allowed.shape, heads)
        return allowed[..., None] * tenths / 10


Inputs = Callable[[Numbers], Iterable[tuple]]  # gives each case's arguments, the smallest first


@dataclass
class Task:
    signature: str
    shapes: str  # its docstring
    text: str  # for the handout; each @slot@ becomes an option's words
    code: str  # the reference's body; each @slot@ becomes an option's code
    slots: dict[str, dict[str, tuple[str, str]]]  # slot -> option -> its words and its code
    parts: dict[str, tuple[int, Inputs]]  # the values are marked in parts: points, and their cases
    slips: list[tuple[str, str, str]] = field(default_factory=list)  # right code, wrong code, hint
    sized: Callable[[Numbers, int], tuple] | None = None  # the arguments for so many people
    qualities: dict[str, int] = field(default_factory=dict)  # gradients, speed, memory: points
    by_hand: tuple | None = None  # the arguments of the handout's case by hand
    ignores_diagonal: bool = False  # it gives edges, and nobody has one to themselves

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @property
    def lesson(self) -> Choice | None:
        """None for an extension, which the lessons do not have in any form."""
        has_one = all(LESSON in options for options in self.slots.values())
        return dict.fromkeys(self.slots, LESSON) if has_one else None

    @property
    def variants(self) -> list[Choice]:
        names = [[name for name in options if name != LESSON] for options in self.slots.values()]
        return [dict(zip(self.slots, picked)) for picked in product(*names)]

    def variant(self, seed: int) -> Choice:
        """A seed and the next never give the same one."""
        variants = self.variants
        random.Random(self.name).shuffle(variants)
        return variants[seed % len(variants)]

    def words(self, choice: Choice) -> str:
        text = textwrap.dedent(self.text).strip()
        return re.sub(r"@(\w+)@", lambda x: self.slots[x[1]][choice[x[1]]][0], text)

    def source(self, body: str) -> str:
        return f'def {self.signature}:\n    """{self.shapes}"""\n{textwrap.indent(body, "    ")}\n'

    def reference(self, choice: Choice) -> str:
        code = textwrap.dedent(self.code).strip()
        return self.source(re.sub(r"@(\w+)@", lambda x: self.slots[x[1]][choice[x[1]]][1], code))

    def function(self, source: str) -> Callable:
        names = {"torch": torch, "F": F}
        exec(source, names)
        return names[self.name]
