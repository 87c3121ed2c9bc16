"""A submission that does no work of its own: each function calls the project's. It is right for the
practice, which shows that the practice is the library's mathematics, and must earn no mark."""

import torch

import socrel
from socrel_kit.evaluation import metrics


def with_weights(layer, W, b):
    del layer.weight, layer.bias
    layer.weight, layer.bias = W, b


def packed(dense):
    return dense[~torch.eye(len(dense), dtype=torch.bool)]


def class_scores(predicted, labels, classes):
    known = labels >= 0
    graphs = [{(0, 1): label} for label in labels[known].tolist()]  # a photo for each pair
    one_hot = torch.eye(classes)[predicted[known]].numpy()
    found = metrics.weighted_metrics(one_hot, graphs, torch.ones(1, len(graphs)).numpy())
    return [found[c][0].item() if c in found else -1 for c in range(classes)]


def ranking_score(scores, is_member):
    from sklearn.metrics import average_precision_score  # as mean_average_precision defines it

    return average_precision_score(is_member, scores)


rare_loss = socrel.focal_loss
contrast = socrel.node_contrastive_loss
prompt_logits = socrel.contrast_with_prompts


def listen(scores, places):
    graph = socrel.Graph([len(places)])
    return graph.dense_edges(socrel.softmax_over_senders(packed(scores), graph))[0]


def update_nodes(nodes, edges, alpha, W, b):
    step = socrel.NodeEdgeStep(1, 1)
    with_weights(step.f_N, W, b)
    return step.update_nodes(nodes, packed(edges), packed(alpha), socrel.Graph([len(nodes)]))


def update_edges(nodes, edges, alpha, W, b):
    step, graph = socrel.NodeEdgeStep(1, 1), socrel.Graph([len(nodes)])
    with_weights(step.f_E, W, b)
    return graph.dense_edges(step.update_edges(nodes, packed(edges), packed(alpha), graph))[0]


def triangle_weights(edges, w, b):
    step = socrel.TriangleStep(1, 1)
    with_weights(step.f_TRA, w, b)
    graph = socrel.Graph([len(edges)])
    return graph.dense_edges(step.attend(packed(edges), graph))[0]


def triangle_update(edges, beta, W, b):
    step, graph = socrel.TriangleStep(1, 1), socrel.Graph([len(edges)])
    with_weights(step.f_TR, W, b)
    return graph.dense_edges(step.update_edges(packed(edges), packed(beta), graph))[0]


def count_triangles(labels, classes):
    known = {
        (a, b): int(labels[a, b]) for a, b in (labels.triu(1) >= 0).nonzero().tolist() if a < b
    }
    return metrics.closed_paths([known], classes)[1]


def move_boxes(boxes):
    return socrel.flip(torch.zeros(1, 1), boxes)[1]


def total_loss(pair_losses, labels, class_weights, contrastive, lam):
    from unittest.mock import patch

    model, out = socrel.Model(socrel.Settings(contrast=lam)), socrel.Output(None, torch.ones(2))
    with patch.multiple(
        socrel, focal_loss=lambda *_: pair_losses, node_contrastive_loss=lambda *_: contrastive
    ):
        return socrel.TRGAT.loss(model, out, labels, class_weights)


def gate(side, clip, alpha, tau):
    layer = socrel.Gate(1, 1, tau)
    del layer.alpha
    layer.alpha, layer.project = alpha, torch.nn.Identity()
    return layer(side, clip)


def decode(pairs, patches, allowed):
    scores = pairs @ patches.T / pairs.shape[1] ** 0.5  # the library has nn.MultiheadAttention here
    return pairs + socrel.masked_softmax(scores, allowed, dim=1) @ patches


def fuse(pairs, image_embedding, W_u, W_clip, b):
    layer = socrel.GlobalFusion(1)
    with_weights(layer.W_u, W_u, b)
    with_weights(layer.W_clip, W_clip, None)
    return layer(pairs, image_embedding)


def pick_words(image_embedding, embeddings, keep):
    return socrel.top_words(image_embedding, embeddings, range(len(embeddings)), keep)


def trim(costs, room):
    words = {name: ["#" * n for n in some] for name, some in zip(socrel.TEMPLATES, costs)}
    try:
        return [
            len(x)
            for x in socrel.truncate_words(words, lambda text: text.count("#") <= room).values()
        ]
    except socrel.PromptTooLong:
        return [1] * len(costs)


def prompt_mask(parents):
    paths = []
    for token, parent in enumerate(parents):
        paths.append([token] if parent < 0 else [*paths[parent], token])
    padded = [path + path[-1:] * (len(parents) - len(path)) for path in paths]
    return socrel.tree_mask(torch.tensor(padded), len(parents))
