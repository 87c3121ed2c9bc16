"""TRGAT's equations against their loop versions, in float64: values and gradients."""

from itertools import combinations

import loops
import pytest
import torch
from helpers import assert_same, random_batch, tiny_model
from torchvision.ops import roi_align, sigmoid_focal_loss

import socrel
from socrel_kit import rivals

SIZES = [3, 1, 5, 2]


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def directed(n):
    return [(j, i) for j in range(n) for i in range(n) if j != i]


def by_photo(nodes, edges):
    parts = zip(SIZES, nodes.split(SIZES), edges.split([n * (n - 1) for n in SIZES]))
    return [(list(x), dict(zip(directed(n), e))) for n, x, e in parts]


def stack(groups):
    return torch.stack([x for g in groups for x in (g.values() if isinstance(g, dict) else g)])


@pytest.fixture
def graph():
    graph = socrel.Graph(SIZES)
    return leaf(sum(SIZES), 12), leaf(len(graph.source), 12), graph


def test_eq1_to_3_nodes_and_edges():
    model, batch = tiny_model().double(), random_batch(*SIZES)
    batch.boxes = [boxes.double() for boxes in batch.boxes]
    torch.nn.init.zeros_(model.region.RA[-1].bias)  # so that the ReLU cuts somewhere
    maps, nodes, edges = [leaf(8, 6, 9) for _ in SIZES], [], []
    for features, boxes in zip(maps, batch.boxes):

        def pool(box, features=features):
            pixels = box * torch.tensor([9, 6, 9, 6])
            return roi_align(features[None], [pixels[None]], 2, aligned=True)[0]

        nodes += [loops.node_feature(model, pool(box), box) for box in boxes]
        edges += [
            loops.edge_feature(model, pool, boxes[j], boxes[i]) for j, i in directed(len(boxes))
        ]
    our_nodes, attention = model.to_nodes(maps, batch)
    our_edges = model.to_edges(maps, batch)
    assert (attention["region"] == 0).any() and (attention["region"] > 0).any()
    inputs = maps + [p for p in model.parameters() if p.requires_grad]
    assert_same(torch.cat([our_nodes, our_edges]), torch.stack(nodes + edges), inputs)


@pytest.mark.parametrize("heads", [1, 3])
def test_eq4_to_8_one_layer(graph, heads):
    nodes, edges, graph = graph
    layer = socrel.TRGATLayer(socrel.Settings(dim=12, heads=heads)).double()
    new_nodes, new_edges, attention = layer(nodes, edges, graph)
    literal = [loops.trgat_layer(layer, *photo) for photo in by_photo(nodes, edges)]
    inputs = [nodes, edges, *layer.parameters()]
    assert_same(new_nodes, stack(photo[0] for photo in literal), inputs)
    assert_same(new_edges, stack(photo[1] for photo in literal), inputs)
    alpha = [photo[2][edge] for n, photo in zip(SIZES, literal) for edge in directed(n)]
    assert_same(attention["alpha"], torch.stack(alpha), inputs)
    beta = torch.zeros_like(attention["beta"])  # exactly zero wherever there is no triangle
    for b, photo in enumerate(literal):
        for (j, k, i), weights in photo[3].items():
            beta[b, j, i, k] = weights
    assert_same(attention["beta"], beta, inputs)


def test_layers_stack_and_both_directions_are_averaged(graph):
    nodes, edges, graph = graph
    reasoner, logits = socrel.Reasoner(socrel.Settings(dim=12, heads=2), 4).double(), []
    for x, e in by_photo(nodes, edges):
        for layer in reasoner.layers:
            x, e, _, _ = loops.trgat_layer(layer, x, e)
        pairs = combinations(range(len(x)), 2)
        logits += [reasoner.classifier((e[a, b] + e[b, a]) / 2) for a, b in pairs]
    inputs = [nodes, edges, *reasoner.parameters()]
    assert_same(reasoner(nodes, edges, graph).logits, torch.stack(logits), inputs)


@pytest.mark.parametrize(
    ("ours", "loop"),
    [(rivals.GATLayer, loops.gat_layer), (rivals.ResidualGATLayer, loops.residual_gat_layer)],
)
def test_gat(graph, ours, loop):
    nodes, edges, graph = graph
    layer = ours(socrel.Settings(dim=12, heads=3)).double()
    literal = stack(loop(layer, x) for x, _ in by_photo(nodes, edges))
    assert_same(layer(nodes, edges, graph)[0], literal, [nodes, *layer.parameters()])


def test_gr2n(graph):
    nodes, edges, graph = graph
    layer = rivals.GR2NLayer(12, 3).double()
    literal = stack(loops.gr2n(layer, x) for x, _ in by_photo(nodes, edges))
    assert_same(layer(nodes, graph)[1], literal, [nodes, *layer.parameters()])


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_eq9_focal_loss(gamma):
    logits, labels = leaf(6, 4), torch.tensor([0, 3, 1, 1, 2, 0])
    ours = socrel.focal_loss(logits, labels, 0.3, gamma)
    literal = [loops.focal(row, label, 0.3, gamma) for row, label in zip(logits, labels)]
    assert_same(ours, torch.stack(literal), [logits])
    theirs = sigmoid_focal_loss(logits, torch.eye(4).double()[labels], 0.3, gamma).sum(1)
    assert_same(ours, theirs, [logits])
    extreme = torch.tensor([[500.0, -500], [-500, 500]], requires_grad=True)
    socrel.focal_loss(extreme, torch.tensor([0, 0]), 0.3, gamma).sum().backward()
    assert extreme.grad.isfinite().all()


def test_eq10_11_node_contrast():
    first, second = leaf(5, 7), leaf(5, 7)
    ours = socrel.node_contrastive_loss(first, second, 0.3)
    assert_same(ours, loops.contrastive(first, second, 0.3), [first, second])


def test_eq12_total_loss_counts_only_labelled_pairs():
    model = tiny_model(contrast=0.7, contrast_tau=0.4, focal_alpha=0.25)
    logits, people, labels = leaf(4, 3), leaf(6, 5), torch.tensor([2, -1, 0, -1])
    each = [loops.focal(logits[n], labels[n], 0.25, 2) for n in (0, 2)]
    literal = sum(each) / 2 + 0.7 * loops.contrastive(people[:3], people[3:], 0.4)
    assert_same(model.loss(socrel.Output(logits, people), labels), literal, [logits, people])
    reweighted = model.loss(socrel.Output(logits), labels, torch.tensor([3.0, 1.0, 0.5]))
    assert_same(reweighted, (0.5 * each[0] + 3 * each[1]) / 2, [logits])


def test_class_weights_by_hand():
    weights = socrel.inverse_frequency(torch.tensor([0, 0, 0, 2]), 3)
    assert weights.tolist() == pytest.approx([2 / 3, 0, 2])


def test_recomputing_the_cnn_changes_no_gradient():
    batch, gradients = random_batch(3, 2), []
    for recompute in (False, True):
        model = tiny_model(finetune=True, recompute=recompute)
        model(batch).logits.square().sum().backward()
        gradients.append([p.grad for p in model.backbone.parameters()])
    assert gradients[0][0].abs().sum() > 0
    torch.testing.assert_close(*gradients)
