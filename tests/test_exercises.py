"""The lessons' exercises: their checks, and how a student's parts reach the later lessons."""

import math
import shutil
from itertools import permutations

import nbformat
import pytest
import torch
import torch.nn.functional as F
from lesson import bugs, cells, checker, parts
from lesson.specs import SPECS
from torch import nn

import socrel

each_part = pytest.mark.parametrize("name", parts.SOURCES)


def fault_of(name, source):
    return parts.find_fault(name, checker.define(name, source, parts.namespace_of(name)))


def test_the_student_writes_the_models():
    modules = [name for name in parts.SOURCES if isinstance(parts.reference(name), type)]
    assert len(modules) >= 10 and list(SPECS) == list(parts.SOURCES)


@each_part
def test_the_solution_passes_and_the_blank_does_not(name):
    assert fault_of(name, parts.SOURCES[name]) is None
    assert fault_of(name, cells.blanked(parts.SOURCES[name])) == checker.NOT_WRITTEN


@each_part
def test_each_slip_fails_and_is_named(name):
    for right, wrong, hint in SPECS[name].slips:
        assert right in parts.SOURCES[name]
        fault = fault_of(name, parts.SOURCES[name].replace(right, wrong))
        assert fault.startswith(f"Wrong. Likely slip: {hint}\nThe smallest input that fails:")


def test_a_failure_shows_the_smallest_input_and_both_values():
    def average_precision(scores, is_member):
        return is_member.float().mean()

    fault = parts.find_fault("average_precision", average_precision)
    assert "scores = [0.9 0.1]" in fault and "expected = 1." in fault and "yours = 0.5" in fault


def test_right_values_without_a_gradient_fail():
    def pair_means(edges):
        return parts.reference("pair_means")(edges).detach()

    assert "gradient" in parts.find_fault("pair_means", pair_means)


def test_the_losses_are_the_librarys():
    logits, labels, (a, b) = torch.randn(7, 3), torch.arange(7) % 3, torch.randn(2, 5, 4)
    for name, arguments, library_arguments in [
        ("focal_loss", (logits, labels, 2), (logits, labels, 0.5, 2)),
        ("inverse_frequency", (labels, 3), (labels, 3)),
        ("node_contrastive_loss", (a, b, 0.2), (a, b, 0.2)),
    ]:
        expected = getattr(socrel, name)(*library_arguments)
        torch.testing.assert_close(parts.reference(name)(*arguments), expected)


class LoopedTriangleStep(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.f_TR, self.f_TRA = nn.Linear(3 * dim, dim), nn.Linear(3 * dim, heads)

    def forward(self, edges):
        B, n, _, D = edges.shape
        H = self.f_TRA.out_features
        new, beta = torch.full_like(edges, 5), torch.zeros(B, n, n, n, H)
        for j, i in permutations(range(n), 2):
            third = [k for k in range(n) if k not in (i, j)]
            hops = torch.stack([edges[:, j, third], edges[:, third, i]], dim=2)  # (B, k, 2, D)
            own = edges[:, j, i, None].expand(-1, len(third), -1)
            weights = F.leaky_relu(self.f_TRA(torch.cat([hops.flatten(2), own], 2))).softmax(1)
            sums = torch.einsum("bkh,bkthd->bthd", weights, hops.unflatten(3, (H, D // H)))
            new[:, j, i] = F.leaky_relu(self.f_TR(torch.cat([sums.flatten(1), edges[:, j, i]], 1)))
            beta[:, j, i, third] = weights
        return new, beta


def softmax_with_infinity(scores, mask, dim):
    scores = torch.where(mask, scores, -math.inf)
    is_empty = scores.isinf().all(dim, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(dim).masked_fill(is_empty, 0)


def looped_average_precision(scores, is_member):
    members = scores[is_member]
    return sum(int((members >= x).sum()) / int((scores >= x).sum()) for x in members) / len(members)


def torchvision_focal_loss(logits, labels, gamma=2):
    from torchvision.ops import sigmoid_focal_loss

    return sigmoid_focal_loss(logits, F.one_hot(labels, logits.shape[1]).float(), 0.5, gamma).sum(1)


@pytest.mark.parametrize(
    "name, part",
    [
        ("TriangleStep", LoopedTriangleStep),
        ("masked_softmax", softmax_with_infinity),
        ("average_precision", looped_average_precision),
        ("focal_loss", torchvision_focal_loss),
        ("standardise", lambda x: F.layer_norm(x, x.shape[-1:])),
        ("distances", lambda points: torch.cdist(points, points)),
    ],
)
def test_another_correct_implementation_passes(name, part):
    assert parts.find_fault(name, part) is None


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes an answer into a copy of the student's notebooks."""
    for path in cells.COURSE.glob("*.ipynb"):
        shutil.copy(path, tmp_path)
    monkeypatch.setattr(cells, "COURSE", tmp_path)
    monkeypatch.setattr(parts, "in_use", {})
    monkeypatch.setattr(parts, "faults", {})

    def save(name, source, cell_before=""):
        notebook = cells.read(path := tmp_path / parts.LESSONS[name])
        [cell] = [x for x in notebook.cells if f"{name} = check(" in x.source]
        cell.source = f"{source}\n{name} = check({name})"
        notebook.cells.insert(2, nbformat.v4.new_code_cell(cell_before))
        nbformat.write(notebook, path)

    return save


def test_a_later_lesson_runs_the_saved_parts_and_says_whose_they_are(save, capsys):
    save(
        "masked_softmax",
        "def masked_softmax(scores, mask, dim):\n    return fill(scores, mask).softmax(dim) * mask",
        "LOW = -float(10**8)\ndef fill(x, mask):\n    return x.masked_fill(~mask, LOW)\nx = 1 / 0",
    )
    save("scale_heads", "def scale_heads(weights, x):\n    return x")
    step = parts.use("NodeEdgeStep")
    assert capsys.readouterr().out == (
        "Yours: masked_softmax.\n"
        "Ours, since yours is not written or not saved: index_grids, NodeEdgeStep.\n"
        "Ours, since yours fails its check: scale_heads (06_triangular_attention.ipynb).\n"
    )
    assert "fill" in step.forward.__globals__["masked_softmax"].__code__.co_names
    assert parts.find_fault("NodeEdgeStep", step) is None


def test_the_reference_is_never_credited_to_the_student(save, capsys):
    def causal_mask(n):
        raise NotImplementedError

    parts.check(parts.check(causal_mask))  # the last line of the cell, run again by itself
    parts.credit("causal_mask")
    said = capsys.readouterr().out
    assert "Right" not in said and "Yours" not in said and "Ours, since" in said


def test_each_bug_shows_its_own_sign_and_no_other():
    for run in bugs.RUNS:
        seen = bugs.measure(run)
        starts_high = seen["train"][0] > 2
        leaks = seen["val_accuracy"][-1] > seen["accuracy"] + 10
        signs = {
            "leak": leaks,
            "missing mask": seen["change"] > 0.05,
            "learning rate": starts_high,
            "overfitting": seen["val"][-1] > 1.5 * seen["val"].min() and not starts_high,
            "commonest class": seen["shares"].max() > 95 and not starts_high,
        }
        expected = [name for name, (its_run, _) in bugs.DIAGNOSES.items() if its_run == run]
        assert [name for name, shows in signs.items() if shows] == expected, run


def test_a_student_who_has_saved_every_solution_is_credited_with_all(save, capsys):
    for name, source in parts.SOURCES.items():
        save(name, source)
    parts.use(*parts.SOURCES)
    assert capsys.readouterr().out == f"Yours: {', '.join(parts.SOURCES)}.\n"
