"""The papers' equations, one person and one head at a time. Slow, and easy to check by eye.

Each function takes one photo. nodes is a list of vectors; edges maps (j, i) to a vector.
"""

import math

import torch
from torch.nn.functional import gelu
from torch.nn.functional import leaky_relu as sigma


def cat(*parts):
    return torch.cat(parts)


def softmax(scores):
    total = sum(score.exp() for score in scores.values())
    return {key: score.exp() / total for key, score in scores.items()}


def by_head(weights, vector):
    return cat(*(weight * part for weight, part in zip(weights, vector.chunk(len(weights)))))


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


# TRGAT


def box_map(box, size):
    x1, y1, x2, y2 = (box * size).tolist()
    grid = torch.zeros(size, size, dtype=box.dtype)
    for row in range(math.floor(y1), math.ceil(y2)):
        for column in range(math.floor(x1), math.ceil(x2)):
            grid[row, column] = 1
    return grid


def node_feature(model, pooled, box):
    attended = pooled * model.region.RA(pooled[None])[0].relu()  # Eq. 1
    f = model.node_encoder
    return f.f_v(attended.flatten()) + f.f_s(box_map(box, f.map_size).flatten())  # Eq. 2


def edge_feature(model, pool, a, b):
    union = torch.stack([min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])])
    f = model.edge_encoder
    return f.f_v(pool(union).flatten()) + f.f_s(box_map(union, f.map_size).flatten())  # Eq. 3


def trgat_layer(layer, nodes, edges):
    f, people, zero = layer.step, range(len(nodes)), torch.zeros_like(nodes[0])
    alpha, new_nodes, fused, beta, new_edges = {}, [], {}, {}, {}
    for i in people:
        senders = [j for j in people if j != i]
        alpha |= softmax({(j, i): sigma(f.f_A(cat(edges[j, i], nodes[i]))) for j in senders})  # 4
        messages = sum((by_head(alpha[j, i], edges[j, i]) for j in senders), zero)
        new_nodes.append(sigma(f.f_N(cat(messages, nodes[i]))))  # Eq. 5
    for j, i in edges:
        ends = by_head(alpha[i, j], nodes[j]) + by_head(alpha[j, i], nodes[i])
        fused[j, i] = sigma(f.f_E(cat(ends, edges[j, i])))  # Eq. 6
    f = layer.triangle
    for j, i in edges:
        third = [k for k in people if k not in (i, j)]
        loops = {(j, k, i): cat(fused[j, k], fused[k, i], fused[j, i]) for k in third}
        beta |= softmax({key: sigma(f.f_TRA(loop)) for key, loop in loops.items()})  # Eq. 7
        detours = cat(zero, zero)
        for k in third:
            weights = beta[j, k, i]
            detours = detours + cat(by_head(weights, fused[j, k]), by_head(weights, fused[k, i]))
        new_edges[j, i] = sigma(f.f_TR(cat(detours, fused[j, i])))  # Eq. 8
    return new_nodes, new_edges, alpha, beta


def focal(logits, label, alpha, gamma):
    total = 0
    for c, logit in enumerate(logits):  # Eq. 9
        p = 1 / (1 + (-logit).exp())
        p, weight = (p, alpha) if c == label else (1 - p, 1 - alpha)
        total = total - weight * (1 - p) ** gamma * p.log()
    return total


def contrastive(first, second, tau):
    union, n, total = [*first, *second], len(first), 0
    for i, node in enumerate(union):
        chance = softmax({k: cosine(node, other) / tau for k, other in enumerate(union) if k != i})
        total = total - chance[(i + n) % (2 * n)].log()  # Eq. 11 inside Eq. 10
    return total / (2 * n)


# Its rivals


def gat_layer(layer, nodes):
    """Eq. 3 and 5 of Veličković et al., with each head's own W and a."""
    new = []
    for own in nodes:
        heads = []
        for W, a in zip(layer.W.weight.chunk(len(layer.a)), layer.a):
            scores = [a @ cat(W @ own, W @ other) for other in nodes]
            alpha = softmax({j: x if x > 0 else 0.2 * x for j, x in enumerate(scores)})
            messages = sum(alpha[j] * (W @ other) for j, other in enumerate(nodes))
            heads.append(torch.where(messages > 0, messages, messages.exp() - 1))
        new.append(cat(*heads))
    return new


def residual_gat_layer(layer, nodes):
    h, new = [layer.W(node) for node in nodes], []
    for i in range(len(h)):
        alpha = softmax({j: sigma(layer.a(cat(h[j], h[i]))) for j in range(len(h)) if j != i})
        new.append(sigma(h[i] + sum(by_head(weights, h[j]) for j, weights in alpha.items())))
    return new


def gr2n(layer, nodes):
    a, people = layer.a.weight[:, 0], range(len(nodes))
    W = layer.W.weight.chunk(len(a))

    def logit(h, c, i, j):
        return a[c] @ cat(W[c] @ h[i], W[c] @ h[j])

    new = []
    for i in people:
        messages = torch.zeros_like(nodes[i])
        for c in range(len(a)):
            for j in (j for j in people if j != i):
                messages = messages + logit(nodes, c, i, j).sigmoid() * (W[c] @ nodes[j])
        new.append(layer.gru(messages, nodes[i]))
    edges = [(j, i) for j in people for i in people if i != j]
    return {(j, i): torch.stack([logit(new, c, i, j) for c in range(len(a))]) for j, i in edges}


# ConSoR


def standardise(x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()


def attend(query, keys, values, heads):
    scores = [(query * key).view(heads, -1).sum(1) / math.sqrt(len(query) / heads) for key in keys]
    weights = softmax(dict(enumerate(scores)))
    return sum(by_head(weights[n], value) for n, value in enumerate(values)), weights


def mlp(layers, x):
    return layers[3](gelu(layers[1](layers[0](x))))


def msa(layer, tokens, causal=False):
    q, k, v = zip(*(layer.qkv(layer.norm(token)).chunk(3) for token in tokens))
    new = []
    for n, token in enumerate(tokens):
        seen = n + 1 if causal else len(tokens)
        token = token + layer.out(attend(q[n], k[:seen], v[:seen], layer.heads)[0])
        new.append(token + mlp(layer.mlp, token))
    return new


def side_branch(branch, side, state, clip, fused, tau, causal):
    """clip[i] holds the tokens of CLIP's layer i; fused maps a state j to that i."""
    for j in range(5):
        if j in fused:
            gate = branch.gates[str(fused[j])]
            mu = 1 / (1 + (-gate.alpha / tau).exp())  # Eq. 2, 4
            theirs = [gate.project(standardise(token)) for token in clip[fused[j]]]
            state = [mu * x + (1 - mu) * y for x, y in zip(state, theirs)]  # Eq. 1, 3
        if j < 4:
            state = msa(side[j], state, causal)  # Eq. 5, 6
    return [branch.out(token) for token in state]


def roi_mean(patches, box):
    """Eq. 7 with one output cell: the mean of bilinear samples, about one for each patch."""
    side = math.isqrt(len(patches))

    def samples(low, high):
        n = math.ceil(high - low)
        return [min(max(low + (k + 0.5) * (high - low) / n - 0.5, 0), side - 1) for k in range(n)]

    x1, y1, x2, y2 = (box * side).tolist()
    points, total = [(x, y) for x in samples(x1, x2) for y in samples(y1, y2)], 0
    for x, y in points:
        for n, patch in enumerate(patches):
            total = total + max(0, 1 - abs(x - n % side)) * max(0, 1 - abs(y - n // side)) * patch
    return total / len(points)


def cir(module, patches, image_embedding, boxes):
    people = msa(module.interpersonal[0], [roi_mean(patches, box) for box in boxes])  # Eq. 7, 8
    decoder, pairs, looked = module.contextual[0], {}, {}
    W, b = decoder.attention.in_proj_weight.chunk(3), decoder.attention.in_proj_bias.chunk(3)
    keys, values = ([W[n] @ patch + b[n] for patch in patches] for n in (1, 2))
    for i, j in ((i, j) for i in range(len(boxes)) for j in range(len(boxes)) if i != j):
        u = module.join(cat(people[i], people[j]))  # Eq. 9
        query = W[0] @ decoder.norm(u) + b[0]
        seen, weights = attend(query, keys, values, decoder.attention.num_heads)
        u = u + decoder.attention.out_proj(seen)
        u = u + mlp(decoder.mlp, u)  # Eq. 10
        g = module.fusion
        z = (g.W_u.weight @ u + g.W_clip.weight @ image_embedding + g.W_u.bias).sigmoid()  # Eq. 11
        pairs[i, j] = z * u + (1 - z) * image_embedding  # Eq. 12
        looked[i, j] = torch.stack([weight.mean() for weight in weights.values()])
    return pairs, looked
