"""How each part of the lessons is checked: its cases, the smallest first, and its likely slips.

A slip names a piece of the part's reference, what a student might write instead, and a hint.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, randn, tensor

from lesson.checker import Case, Spec

WRONG_AXIS = "the softmax runs over the wrong axis."
NO_MASK = "the mask is missing."
ORDER = "the concatenation is in another order than the equation's."
NO_RESIDUAL = "a residual connection is missing."


def small(*shape: int) -> Tensor:
    """Whole numbers, which are easy to work with by hand."""
    return torch.randint(1, 4, shape).float()


def boxes(*shape: int) -> Tensor:
    corners = 0.45 * torch.rand(*shape, 2)
    return torch.cat([corners, corners + 0.1 + 0.4 * torch.rand(*shape, 2)], dim=-1)


def calls(make: Callable[[], list[tuple]]) -> Callable[[], list[Case]]:
    return lambda: [Case(args) for args in make()]


def graphs(*sizes: tuple[int, ...], nodes: bool = True, more: tuple = ()) -> list[Case]:
    """Cases of a graph layer, for each (photos, people, dim, heads). The last is not round."""
    cases = []
    for size in sizes:
        B, n, dim, heads = size
        draw = randn if size == sizes[-1] else small
        inputs = (draw(B, n, dim), draw(B, n, n, dim))
        cases.append(Case(inputs if nodes else inputs[1:], (dim, heads, *more)))
    return cases


def any_diagonal(place: int) -> Callable[[tuple], tuple]:
    """The output in this place is edges, whose diagonal means nothing."""

    def ignore(outputs: tuple) -> tuple:
        edges = outputs[place]
        diagonal = torch.eye(edges.shape[1], dtype=torch.bool)[..., None]
        return *outputs[:place], edges.masked_fill(diagonal, math.nan), *outputs[place + 1 :]

    return ignore


SIZES = (1, 2, 1, 1), (1, 3, 1, 1), (1, 4, 1, 1), (1, 3, 2, 2), (2, 5, 6, 2)
ONE_BOX = tensor([[[0.0, 0.5, 0.5, 1.0]]])


def with_one_weight(train_one_epoch: Callable) -> Callable:
    """Trains y = weight * x by SGD, with a rate that halves at each step."""

    @torch.enable_grad()
    def train(weight: float, xs: list[float], ys: list[float], lr: float) -> dict:
        model = nn.Linear(1, 1, bias=False).eval()
        nn.init.constant_(model.weight, weight)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        batches = [((tensor([x]),), tensor([y])) for x, y in zip(xs, ys)]
        loss = train_one_epoch(model, batches, nn.functional.mse_loss, optimizer, scheduler)
        return {
            "the loss that it returns": round(loss, 3) if isinstance(loss, float) else loss,
            "the weight afterwards": round(model.weight.item(), 3),
            "model.training": model.training,
        }

    return train


def applied(make_module: Callable) -> Callable:
    """For a function that returns a module: its layers, as PyTorch prints them."""
    return lambda dim: [repr(layer) for layer in make_module(dim)]


class SideLayer:
    """Stands in for a side layer: x * factor, plus the sum of the tokens that the mask allows."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.factor * x.flip(-1) + (0 if mask is None else mask.float() @ x)

    def __repr__(self) -> str:
        return f"a layer that reverses the channels and scales by {self.factor}"


def branch_cases() -> list[Case]:
    side, causal = [SideLayer(x) for x in (2, -1, 0.5, 3)], torch.ones(3, 3).tril().bool()
    every = [0, 3, 6, 9, 12]
    return [
        Case((small(1, 1, 3), small(1, 5, 1, 3), side), (3, 3, 1, [])),
        *(Case((randn(1, 1, 3), randn(1, 5, 1, 3), side), (3, 3, 2, [x])) for x in every),
        Case((randn(2, 3, 3), randn(2, 5, 3, 4), side, causal), (4, 3, 2, [3, 6])),
        Case((randn(2, 3, 3), randn(2, 5, 3, 4), side, causal), (4, 3, 2, every)),
    ]


def adapter_inputs(B: int, C: int) -> tuple[Tensor, ...]:
    eot = torch.arange(B * C).view(B, C) % 3 + 1
    return randn(B, 3, 4, 4), randn(B, 5, 4, 6), randn(B, C, 5, 5, 3), eot


def consor_cases() -> list[Case]:
    cases = []
    for B, n, more in (1, 2, ()), (2, 3, (5.0, randn(3, 4))):
        pixels, image_states, text_states, eot = adapter_inputs(B, 3)
        inputs = pixels, image_states, randn(B, 4), boxes(B, n), text_states, eot
        cases.append(Case((*inputs, *more), (4, 2, 6, 3, 6, 3, 4, 2)))
    return cases


def trgat_cases() -> list[Case]:
    init = [2, 3], 2, 3, 4, 4, 2, 3
    return [
        Case(([randn(B, 2, 6, 8), randn(B, 3, 3, 4)], boxes(B, n), *more), init)
        for B, n, more in [(1, 2, ()), (2, 4, (randn(2, 4, 4, 4),))]
    ]


def pair_labels(n: int, classes: int) -> Tensor:
    upper = torch.randint(classes + 1, (n, n)).triu(1)
    return upper + upper.T - 1


# fmt: off
SPECS: dict[str, Any] = {
    # 1
    "class_recalls": Spec(calls(lambda: [
        (tensor([0, 1]), tensor([0, 1]), 2), (tensor([0, 1, 1]), tensor([0, 0, 1]), 2),
        (tensor([0, 2, 1, 1, 2, 2, 0]), tensor([0, 0, 0, 1, 1, 2, 2]), 3),
    ]), [("labels == c", "predicted == c", "that is precision, and not recall."),
         ("torch.stack", "100 * torch.stack", "those are percentages, and not fractions.")],
        gradients=False),
    "average_precision": Spec(calls(lambda: [
        (tensor([0.9, 0.1]), tensor([True, False])), (tensor([0.2, 0.7]), tensor([True, False])),
        (tensor([0.3, 0.9, 0.1, 0.5]), tensor([True, True, False, False])),
        (torch.rand(9), torch.arange(9) % 3 == 0),
    ]), [("descending=True", "descending=False", "the highest score must come first."),
         ("precisions[ranked]", "precisions", "take the precisions at the members only."),
         ("[scores.argsort(descending=True)]", "", "the pairs are not sorted by their scores.")],
        gradients=False),
    # 2
    "distances": Spec(
        calls(lambda: [(tensor([[0.0, 0], [3, 4]]),), (randn(4, 3),)]),
        [(".sqrt()", "", "the square root is missing.")], gradients=False),
    "index_grids": Spec(
        calls(lambda: [(2, 2), (3, 2), (3, 3)]),
        [('"ij"', '"xy"', 'the first two grids are exchanged: use indexing="ij".')],
        gradients=False),
    "triangle_mask": Spec(
        calls(lambda: [(2,), (3,), (5,)]),
        [("(j != i) & ", "", "j and i must differ too."),
         (" & (k != j)", "", "k must differ from j too.")], gradients=False),
    "pair_up": Spec(
        calls(lambda: [(tensor([[[1.0], [2]]]),), (randn(2, 3, 4),)]),
        [("j, i =", "i, j =", "the sender j comes first, and then the receiver i.")]),
    "pair_means": Spec(
        calls(lambda: [(tensor([[0.0, 1], [3, 0]]).view(1, 2, 2, 1),), (randn(2, 4, 4, 3),)]),
        [("edges[:, b, a]", "edges[:, a, b]", "only one of each pair's two edges is used."),
         (" / 2", "", "that is the sum, and not the mean.")]),
    # 3
    "masked_softmax": Spec(calls(lambda: [
        (tensor([1.0, 1, 2]), tensor([True, True, False]), 0),
        (tensor([[1.0, 2], [3, 3]]), tensor([[False, False], [True, True]]), 1),
        (randn(2, 3, 3, 2), ~torch.eye(3, dtype=torch.bool)[..., None], 1),
    ]), [(".masked_fill(~mask, -1e9)", "", "the mask must act before the softmax too."),
         (" * mask", "", "a row with no allowed entry must be all zeros."),
         ("softmax(dim) *", "softmax(-1) *", WRONG_AXIS)]),
    "attention": Spec(calls(lambda: [
        (tensor([[1.0]]), tensor([[0.0], [1]]), tensor([[4.0], [8]])),
        (small(2, 4), small(3, 4), small(3, 4)),
        (randn(2, 3, 3, 4), randn(2, 3, 5, 4), randn(2, 3, 5, 4), torch.ones(3, 5).tril().bool()),
    ]), [(" / math.sqrt(keys.shape[-1])", "", "the scores are not divided by √d."),
         ("dim=-1", "dim=-2", f"{WRONG_AXIS} It must run over the keys."),
         ("if mask is None", "if True", NO_MASK)]),
    "MultiHeadAttention": Spec(lambda: [
        Case((small(1, 1, 1), tensor([[[1.0], [2]]])), (1, 1)),
        Case((small(1, 2, 2), small(1, 3, 2)), (2, 2)),
        Case((randn(2, 3, 6), randn(2, 4, 6), torch.ones(3, 4).tril().bool()), (6, 2)),
    ], [("y.transpose(1, 2).reshape", "y.reshape", "swap the axes back before joining the heads."),
        ("self.out(y)", "y", "the last linear layer, out, is not applied."),
        ("v, mask)", "v)", NO_MASK)]),
    # 4
    "count_paths": Spec(calls(lambda: [
        (tensor([[-1, 0, 0], [0, -1, c], [0, c, -1]]), 0) for c in (1, 0, -1)
    ] + [(pair_labels(7, 2), 1)]), [
        ("two_hops[labels >= 0]", "two_hops", "a path counts only if the edge a-b has a label."),
        ("@ in_class", "@ in_class / 2", "(a, k, b) and (b, k, a) are two paths."),
    ], gradients=False),
    "GATLayer": Spec(lambda: [
        Case((tensor([[[1.0], [2]]]), torch.ones(2, 2).bool()), (1,)),
        Case((randn(2, 4, 3), torch.ones(4, 4).triu().bool()), (3,)),
    ], [("dim=1", "dim=2", f"{WRONG_AXIS} It must run over the senders j."),
        (", 0.2)  #", ")  #", "the LeakyReLU's slope must be 0.2."),
        ("masked_softmax(scores, is_neighbour, dim=1)", "scores.softmax(1)", NO_MASK),
        ("bji,bjd", "bij,bjd", "the sum must run over the senders j.")]),
    # 5
    "FeaturePyramid": Spec(lambda: [
        Case(([small(1, 1, 2, 2), small(1, 1, 1, 1)],), ([1, 1], 1)),
        Case(([randn(2, 2, 5, 7), randn(2, 3, 3, 4), randn(2, 4, 2, 2)],), ([2, 3, 4], 2)),
    ], [("self.output(merged)", "merged", "the output convolution is not applied."),
        ("finer + ", "0 * finer + ", "the finer levels are not added in.")]),
    "roi_crop": Spec(calls(lambda: [
        (torch.arange(8.0).view(1, 1, 2, 4), ONE_BOX, 1), (randn(2, 3, 5, 8), boxes(2, 4), 2),
    ]), [("[w, h, w, h]", "[h, w, h, w]", "x goes with the width, and y with the height."),
         ("list(in_cells)", "list(boxes)", "the boxes must be scaled to the map's cells."),
         ("size, aligned=True", "size", "aligned=True is missing.")]),
    "RegionAttention": Spec(lambda: [
        Case((small(1, 1, 1, 2, 2),), (1,)), Case((randn(2, 3, 2, 3, 3),), (2,)),
        Case((randn(2, 2, 3, 4, 4),), (3,)), Case((randn(1, 3, 4, 3, 3),), (4,)),
    ], [("F.relu(self.RA(flat))", "self.RA(flat)", "the ReLU of Eq. 1 is missing.")],
        initial=["RA.3.weight", "RA.3.bias"]),
    "union_boxes": Spec(
        calls(lambda: [(tensor([[[0.1, 0.2, 0.3, 0.9], [0.5, 0.1, 0.7, 0.8]]]),), (boxes(2, 3),)]),
        [("torch.maximum(boxes", "torch.minimum(boxes", "the far corner takes the maximum.")],
        gradients=False),
    "spatial_maps": Spec(calls(lambda: [(ONE_BOX, 2), (boxes(2, 3), 5)]), [
        ("x1, y1, x2, y2 =", "y1, x1, y2, x2 =", "x gives the column, and y the row."),
        ("< cells + 1", "<= cells", "a cell that the box only partly covers counts too."),
    ], gradients=False),
    "BoxEncoder": Spec(lambda: [
        Case((small(1, 1, 1, 1, 1), ONE_BOX), (1, 1, 2, 1)),
        Case((randn(2, 3, 2, 3, 3), boxes(2, 3)), (2, 3, 4, 5)),
    ], [(" + self.f_s(maps.flatten(2))", "", "the spatial part is missing.")]),
    # 6
    "scale_heads": Spec(calls(lambda: [
        (tensor([1.0, 10]), tensor([1.0, 2, 3, 4])), (randn(2, 3, 3, 2), randn(2, 3, 3, 6)),
    ]), [("repeat_interleave(slice_width, dim=-1)", "tile(slice_width)",
          "each head's slice is contiguous: repeat_interleave, not repeat.")]),
    "NodeEdgeStep": Spec(lambda: graphs(*SIZES), [
        ("None], dim=1)", "None], dim=2)", f"{WRONG_AXIS} It must run over the senders j."),
        ("dim=-1)))", "dim=-1)), 0.2)", "σ has its default slope here, and not GAT's 0.2."),
        ("(j != i)", "(j == j)", f"{NO_MASK} Nobody has an edge to themselves."),
        ("[edges, nodes[:, i]]", "[edges, nodes[:, j]]", "Eq. 4 reads the receiver N_i."),
        ("[edges, nodes[:, i]]", "[nodes[:, i], edges]", f"in Eq. 4, {ORDER}"),
        ("scores = F.leaky_relu", "scores = ", "σ is missing before the softmax."),
        (".sum(dim=1)", ".sum(dim=2)", "Eq. 5 sums over the senders j, which is axis 1."),
        ("alpha[:, i, j]", "alpha", "in Eq. 6, N_j is weighted by α_ij, and not by α_ji."),
        ("        ends =", "        nodes = new_nodes\n        ends =", "Eq. 6 reads N, not N'."),
    ], any_diagonal(1)),
    "TriangleStep": Spec(lambda: graphs(*SIZES, nodes=False), [
        ("None], dim=3)", "None], dim=2)", f"{WRONG_AXIS} It must run over k."),
        ("triangle_mask(n)", "(j != i)", f"{NO_MASK} k must differ from both j and i."),
        ("edges[:, k, i]", "edges[:, i, k]", "the second hop runs from k to i."),
        ("edges[:, j, k]", "edges[:, k, j]", "the first hop runs from j to k."),
        ("scores = F.leaky_relu", "scores = ", "σ is missing before the softmax."),
        ("[first, second, edges]", "[edges, first, second]", f"in Eq. 8, {ORDER}"),
        ("first = scale_heads(beta, jk).sum(dim=3)  # (B, j, i, D)\n"
         "        second = scale_heads(beta, ki).sum(dim=3)",
         "first, second = scale_heads(beta, torch.cat([jk, ki], -1)).sum(3).chunk(2, -1)",
         "each hop must be sliced into heads by itself, before they are concatenated."),
    ], any_diagonal(0)),
    "TRGATLayer": Spec(
        lambda: graphs(SIZES[1], more=(False,)) + graphs(*SIZES[1:]),
        [("edges, _ = self.triangle(edges)", "pass", "the triangle step is not applied.")],
        any_diagonal(1)),
    "Reasoner": Spec(
        lambda: graphs(SIZES[1], more=(2, 1, False)) + graphs(*SIZES[3:], more=(3,)),
        [("nodes, edges = layer(", "_, edges = layer(", "pass on the new nodes too."),
         ("TRGATLayer(dim, heads, triangles) for _ in range(depth)",
          "[TRGATLayer(dim, heads, triangles)] * depth", "that list repeats one layer."),
         ]),
    # 7
    "focal_loss": Spec(calls(lambda: [
        (tensor([[0.0, 1]]), tensor([0]), 0), (tensor([[0.0, 1]]), tensor([0]), 2),
        (tensor([[-200.0, 200]]), tensor([0]), 2), (randn(4, 3), tensor([0, 2, 1, 1]), 3),
    ]), [("0.5 * ", "", "the factor of a half is missing."),
         ("logits, -logits", "logits, logits", "for the other classes the correct answer is no."),
         ("(1 - log_p.exp())", "log_p.exp()", "the factor is (1 - p)^γ, and not p^γ."),
         (".sum(dim=1)", ".mean(dim=1)", "Eq. 9 sums over the classes.")]),
    "inverse_frequency": Spec(
        calls(lambda: [(tensor([0, 0, 0, 1]), 2), (torch.arange(11) % 4 % 3, 3)]),
        [("(classes * counts)", "counts", "it is not divided by the number of classes.")],
        gradients=False),
    "ProjectionHead": Spec(
        lambda: [Case((tensor([[1.0], [-2]]),), (1,)), Case((randn(2, 3, 4),), (4,))],
        [("F.relu(self.hidden(nodes))", "self.hidden(nodes)", "the ReLU is missing.")]),
    "cosine_similarities": Spec(calls(lambda: [
        (tensor([[3.0, 4]]), tensor([[2.0, 0], [0, 1]])), (randn(2, 3, 4), randn(2, 5, 4)),
        (randn(2, 3, 3, 4), randn(2, 1, 5, 4)),
    ]), [("F.normalize(b, dim=-1)", "b", "both sides must be scaled to length 1.")]),
    "node_contrastive_loss": Spec(calls(lambda: [
        (torch.eye(2), torch.eye(2), 1.0), (torch.eye(2), small(2, 2), 0.5),
        (randn(4, 3), randn(4, 3), 0.2),
    ]), [("torch.eye(2 * n, dtype", "torch.zeros(1, dtype", "a node competes with itself."),
         ("-1e9", "0", "a score of 0 still counts in the softmax: the mask needs a very low one."),
         (" / tau", " * tau", "the cosines are divided by τ.")]),
    # 8
    "TRGAT": Spec(trgat_cases, [
        (" + edge_extra", "", "edge_extra is not added to the edges."),
        ("= self.region(", "= (", "region attention is not applied to the people."),
        ("= self.edge_encoder(", "= self.node_encoder(", "the edges have their own encoder."),
    ]),
    "train_one_epoch": Spec(calls(lambda: [
        (0.0, [1.0], [0.25], 0.5), (0.0, [1.0, 1.0], [0.25, 0.5], 0.25),
        (0.0, [1.0, 2.0, 1.0], [5.0, 1.0, -3.0], 0.4),
    ]), [("optimizer.zero_grad()", "pass", "the gradients accumulate: zero_grad is missing."),
         ("scheduler.step()", "pass", "the scheduler must step after every batch."),
         ("    nn.utils.clip_grad_norm_(", "    (", "clip between backward and step."),
         ("model.train()", "pass", "model.train() is missing."),
         ("loss.item()", "loss", "return a Python number, with .item().")],
        gradients=False, harness=with_one_weight),
    # 9
    "standardise": Spec(
        calls(lambda: [(tensor([1.0, 3]),), (tensor([2.0, 2]),), (randn(2, 3, 4),)]),
        [("centred.square().mean(", "centred.var(", "the variance must divide by D, not D - 1."),
         ("dim=-1", "dim=0", "each token is normalised over its own channels, the last axis.")]),
    "feed_forward": Spec(calls(lambda: [(1,), (3,)]), gradients=False, harness=applied),
    "TransformerLayer": Spec(lambda: [
        Case((small(1, 2, 3),), (3, 1)),
        Case((randn(2, 3, 4), torch.ones(3, 3).tril().bool()), (4, 2)),
    ], [("x = x + self.attention", "x = normed + self.attention",
         "the residual connection adds to x itself, and not to the normed x."),
        ("(normed, normed, mask)", "(normed, x, mask)", "the keys and values are normed too."),
        ("normed, mask)", "normed)", NO_MASK),
        ("x + self.mlp(x)", "self.mlp(x)", NO_RESIDUAL)]),
    "causal_mask": Spec(calls(lambda: [(2,), (4,)]), [
        (".tril()", ".triu()", "the rows are the queries, so True lies below the diagonal."),
        (".tril()", ".tril(-1)", "a token may attend to itself."),
    ], gradients=False),
    # 10
    "PatchEmbedding": Spec(
        lambda: [Case((small(1, 3, 2, 2),), (2, 1, 1)), Case((randn(2, 3, 6, 6),), (6, 2, 4))],
        [(" + self.position", "", "the position embedding is not added."),
         (".flatten(2).transpose(1, 2)", ".reshape(len(pixels), *self.position.shape)",
          "the channels must be moved last with a transpose; a reshape mixes them up.")]),
    "clip_loss": Spec(calls(lambda: [
        (torch.eye(2), torch.eye(2), 1.0), (randn(3, 4), randn(3, 4), 5.0),
    ]), [("logits.T", "logits", "only the rows are used; the loss is symmetric."),
         (") / 2", ")", "that is the sum of the two directions, and not their mean.")]),
    # 11
    "Gate": Spec(lambda: [
        Case((small(1, 1, 1), tensor([[[1.0, 3]]])), (2, 1, 1.0)),
        Case((randn(2, 3, 2), randn(2, 3, 4)), (4, 2, 0.5)),
    ], [("mu = torch", "mu = 1 - torch", "μ is the side network's share, and 1 - μ is CLIP's."),
        (" / self.tau", "", "α is not divided by τ."),
        ("standardise(clip)", "clip", "CLIP's tokens are not standardised.")], initial=["alpha"]),
    "Branch": Spec(branch_cases, [
        ("(x, mask)  #", "(x)  #", "the mask is not passed to the side layers."),
        ("str(3 * j) in", "3 * j in", "the keys of self.gates are strings."),
        ("range(5)", "range(4)", "the last side layer and the gate after it are missing."),
        ("hidden_states[:, j])", "hidden_states[:, 0])", "stage j reads hidden_states[:, j]."),
    ]),
    "MSAT": Spec(lambda: [Case(adapter_inputs(B, B + 1), (4, 2, 6, 3, 6, 3, 4)) for B in (1, 2)], [
        (", causal_mask(T))", ")", "the text branch needs the causal mask."),
        ("eot.flatten()", "-1", "each prompt ends at its own [EOT], not at the last position."),
        ("standardise(states[:, 0])", "states[:, 0]", "layer 0 is not standardised."),
    ]),
    # 12
    "InterpersonalReasoning": Spec(lambda: [
        Case((randn(1, 4, 3), boxes(1, 2)), (3, 1)), Case((randn(2, 9, 4), boxes(2, 3)), (4, 2)),
    ], [("patches.transpose(1, 2).unflatten(2, (side, side))",
         "patches.reshape(len(patches), -1, side, side)",
         "the channels must be moved first with a transpose; a reshape mixes them up."),
        ("people = self.layer(people)", "pass", "Eq. 8 is not applied.")]),
    "ContextDecoder": Spec(lambda: [
        Case((randn(1, 2, 2, 3), randn(1, 2, 3)), (3, 1)),
        Case((randn(2, 3, 3, 4), randn(2, 4, 4)), (4, 2)),
    ], [("(x), patches)", "(x), self.norm(patches))", "only the queries pass through the norm."),
        ("x = x + context", "x = context", NO_RESIDUAL)]),
    "GlobalFusion": Spec(lambda: [
        Case((small(1, 2, 2, 1), tensor([[5.0]])), (1,)),
        Case((randn(3, 3, 3, 4), randn(3, 4)), (4,)),
    ], [("z = torch", "z = 1 - torch", "z is the edge's share, and 1 - z the image embedding's."),
        ("[:, None, None]", "", "the image embedding needs two new axes, to meet its own photo.")]),
    "CIR": Spec(lambda: [
        Case((randn(B, 4, 4), randn(B, 4), boxes(B, B + 1)), (4, 2)) for B in (1, 2)
    ], [("self.fusion(edges, image_embedding)", "edges", "the global fusion is not applied.")]),
    # 13
    "top_words": Spec(calls(lambda: [
        (tensor([1.0, 0]), tensor([[5.0, 5], [1, 0]]), ["park", "beach"], 1),
        (randn(4), randn(6, 4), list("abcdef"), 3),
    ]), [("cosine_similarities(image_embedding[None], word_embeddings)[0]",
          "word_embeddings @ image_embedding", "that ranks by dot product, and not by cosine.")],
        gradients=False),
    "prompt_logits": Spec(calls(lambda: [
        (small(1, 2, 2, 2), small(1, 2, 2), 10.0), (randn(3, 3, 3, 4), randn(3, 2, 4), 20.0),
    ]), [("prompts[:, None]", "prompts", "the prompts' photo axis is lined up with the people's."),
         ("scale * ", "", "the scale is missing.")]),
    # 14
    "ConSoR": Spec(consor_cases, [
        (" + prompt_extra", "", "prompt_extra is not added to the prompts."),
        ("pair_means(prompt_logits(edges, prompts + prompt_extra, scale))",
         "prompt_logits(pair_means(edges)[:, None], prompts + prompt_extra, scale)[:, 0]",
         "average the two directions' logits, and not their features."),
    ]),
    # 15
    "bootstrap_differences": Spec(calls(lambda: [
        (tensor([1, 0]), tensor([0, 0]), tensor([1, 3]), tensor([[0, 1], [0, 0]])),
        (tensor([1, 2, 5]), tensor([0, 3, 2]), tensor([1, 3, 6]), torch.randint(3, (4, 3))),
    ]), [("pairs[draws].sum(dim=1)", "pairs.sum()", "each draw has its own number of pairs."),
         ("100 * ", "", "those are fractions, and not percentage points.")],
        gradients=False),
    # 16
    "least_certain": Spec(calls(lambda: [
        (tensor([[0.9, 0.1], [0.4, 0.6]]), 1), (randn(6, 3).softmax(1), 3),
    ]), [(".argsort()", ".argsort(descending=True)", "those are the most certain.")],
        gradients=False),
    # Lab A
    "shares_by_size": Spec(calls(lambda: [
        (tensor([2, 3]), tensor([1, 3])), (tensor([2, 5, 2, 3]), tensor([1, 7, 1, 2])),
    ]), [("100 * ", "", "those are fractions, and not percentages.")], gradients=False),
    "PairwiseReasoner": Spec(lambda: [
        Case((small(1, 2, 1), small(1, 2, 2, 1)), (1, 2)),
        Case((randn(2, 4, 3), randn(2, 4, 4, 3)), (3, 2)),
    ], [("[pair_up(nodes), edges]", "[edges, pair_up(nodes)]", ORDER)]),
    "verdict": Spec(calls(lambda: [(1.0, 2.0), (-2.0, -1.0), (-1.0, 3.0), (-3.0, 1.0)]),
        [("if low > 0", "if low + high > 0", "an interval that includes zero is undecided.")],
        gradients=False),
    "reveal": Spec(calls(lambda: [
        (tensor([[1, 0]]), tensor([[True, False]]), 2),
        (tensor([[-1, 2, 0], [1, -1, 1]]), tensor([[1, 1, 0], [0, 0, 1]]).bool(), 3),
    ]), [(" & (labels >= 0)", "", "a pair with no label has nothing to show."),
         ("labels.masked_fill(is_shown, -1)", "labels", "a shown pair must leave the targets.")],
        gradients=False),
}
# fmt: on
