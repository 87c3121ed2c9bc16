"""The assignments' tasks again, as loops written from their texts. Each takes the variant's option
names first. They hold the references to account, as loops.py does socrel.py."""

import math
from itertools import combinations, permutations

import torch
import torch.nn.functional as F


def softmax(scores):
    total = sum(x.exp() for x in scores.values())
    return {key: x.exp() / total for key, x in scores.items()}


def by_head(weights, x):
    return torch.cat([w * part for w, part in zip(weights, x.chunk(len(weights)))])


def cos(a, b):
    return a @ b / (a.norm() * b.norm())


def mean(values):
    return sum(values) / len(values)


def updated(finish, old, parts, W, b):
    y = W @ torch.cat([*parts, old]) + b
    leaky = torch.where(y > 0, y, 0.01 * y)
    return {
        "lesson": leaky,
        "residual": old + leaky,
        "tanh": y.tanh(),
        "gated": old / (1 + (-y).exp()),
    }[finish]


def class_scores(score, empty, predicted, labels, classes):
    found = []
    for c in range(classes):
        pairs = [(p == c, y == c) for p, y in zip(predicted.tolist(), labels.tolist()) if y != -1]
        tp, fp, fn = (pairs.count(x) for x in [(True, True), (True, False), (False, True)])
        k, a, b = {"lesson": (1, 0, 1), "f1": (2, 1, 1), "f2": (5, 1, 4), "jaccard": (1, 1, 1)}[
            score
        ]
        below = k * tp + a * fp + b * fn
        found.append(
            100 * k * tp / below if below else {"lesson": -1, "zero": 0, "full": 100}[empty]
        )
    return found


def ranking_score(score, scores, is_member):
    P, R = [1.0], [0.0]
    for threshold in sorted(set(scores.tolist()), reverse=True):
        passed = [m for x, m in zip(scores.tolist(), is_member.tolist()) if x >= threshold]
        P.append(mean(passed))
        R.append(sum(passed) / int(is_member.sum()))
    steps = range(1, len(P))
    if score == "best f1":
        return max(2 * P[k] * R[k] / (P[k] + R[k]) for k in steps if P[k])
    if score == "at half":
        return max(P[k] for k in steps if R[k] >= 0.5)
    heights = {
        k: {"lesson": P[k], "interpolated": max(P[k:]), "trapezoid": mean(P[k - 1 : k + 1])}
        for k in steps
    }
    return sum((R[k] - R[k - 1]) * heights[k][score] for k in steps)


def rare_loss(focus, total, logits, labels, alpha, gamma):
    found = []
    for row, label in zip(logits.tolist(), labels.tolist()):
        costs = []
        for c, z in enumerate(row):
            p = 1 / (1 + math.exp(-z if c == label else z))
            focal = (1 - p) ** gamma
            w = {
                "lesson": focal,
                "power": 1 - p**gamma,
                "asymmetric": 1 if c == label else focal,
                "decay": math.exp(-gamma * p),
            }
            costs.append(-(alpha if c == label else 1 - alpha) * w[focus] * math.log(p))
        found.append(costs.pop(label) + {"lesson": sum, "worst": max, "mean": mean}[total](costs))
    return found


def calibration_error(total, probabilities, labels, bins):
    sorted_into = {}
    for row, label in zip(probabilities.tolist(), labels.tolist()):
        place = min(bins - 1, int(max(row) * bins))
        sorted_into.setdefault(place, []).append(max(row) - (row.index(max(row)) == label))
    gaps = [abs(mean(some)) for some in sorted_into.values() for _ in some]  # one for each pair
    return {
        "expected": mean(gaps),
        "largest": max(gaps),
        "root": mean([x * x for x in gaps]) ** 0.5,
    }[total]


def listen(who, squash, scores, places):
    alpha = torch.zeros_like(scores)
    for i in range(len(places)):
        heard = {}
        for j in set(range(len(places))) - {i}:
            d, s = abs(places[j] - places[i]), scores[j, i]
            if {"lesson": True, "near": d < 2, "far": d > 2, "left": places[j] <= places[i]}[who]:
                heard[j] = {
                    "lesson": F.leaky_relu(s),
                    "tanh": 2 * s.tanh(),
                    "mutual": s + scores[i, j],
                    "distance": s - d / 2,
                }[squash]
        for j, weight in softmax(heard).items():
            alpha[j, i] = weight
    return alpha


def update_nodes(heard, finish, N, E, alpha, W, b):
    def message(j, i):
        if heard == "balance":
            return by_head(alpha[j, i], E[j, i]) - by_head(alpha[i, j], E[i, j])
        said = {"lesson": E[j, i], "filtered": E[j, i] * N[j], "contrast": E[i, j] + N[j] - N[i]}
        return by_head(alpha[j, i], said[heard])

    people = range(len(N))
    return torch.stack(
        [
            updated(finish, N[i], [sum(message(j, i) for j in people if j != i)], W, b)
            for i in people
        ]
    )


def update_edges(ends, finish, N, E, alpha, W, b):
    new = torch.zeros_like(E)
    for j, i in permutations(range(len(N)), 2):
        x, y = by_head(alpha[i, j], N[j]), by_head(alpha[j, i], N[i])
        both = {
            "lesson": x + y,
            "product": x * y,
            "difference": x - y,
            "larger": torch.where(x > y, x, y),
        }
        new[j, i] = updated(finish, E[j, i], [both[ends]], W, b)
    return new


def sparse_attention(kept, scores, count):
    alpha = torch.zeros_like(scores)
    for i in range(len(scores)):
        for h in range(scores.shape[2]):
            ranked = sorted((-float(scores[j, i, h]), j) for j in range(len(scores)) if j != i)
            some = {
                "best": ranked[:count],
                "not worst": ranked[:-count] + ranked[:1],
                "both ends": ranked[:count] + ranked[-1:],
            }
            for j, weight in softmax({j: scores[j, i, h] for _, j in some[kept]}).items():
                alpha[j, i, h] = weight
    return alpha


def triangle_weights(legs, squash, who, E, w, b):
    n = len(E)
    beta = torch.zeros(n, n, n, len(b))
    for j, i in permutations(range(n), 2):
        scores = {}
        for k in set(range(n)) - {i, j}:
            if {"lesson": True, "near": k in (j - 1, j + 1, i - 1, i + 1), "later": k > min(j, i)}[
                who
            ]:
                three = {
                    "lesson": [(j, k), (k, i), (j, i)],
                    "from k": [(k, j), (k, i), (j, i)],
                    "to k": [(j, k), (i, k), (i, j)],
                    "round": [(j, i), (i, k), (k, j)],
                }
                s = w @ torch.cat([E[edge] for edge in three[legs]]) + b
                scores[k] = {
                    "lesson": F.leaky_relu(s),
                    "tanh": 2 * s.tanh(),
                    "near zero": -s * s / 2,
                    "softplus": s.exp().log1p(),
                }[squash]
        for k, weight in softmax(scores).items():
            beta[j, i, k] = weight
    return beta


def triangle_update(legs, finish, E, beta, W, b):
    new = torch.zeros_like(E)
    for j, i in permutations(range(len(E)), 2):
        first = second = torch.zeros(E.shape[2])
        for k in set(range(len(E))) - {i, j}:
            x, y = {
                "lesson": (E[j, k], E[k, i]),
                "squares": (E[k, j], E[k, i] ** 2),
                "surprise": (E[j, k] - E[j, i], E[i, k]),
                "both ways": (E[j, k], E[k, i] - E[i, k]),
            }[legs]
            first = first + by_head(beta[i, j, k] if legs == "both ways" else beta[j, i, k], x)
            second = second + by_head(beta[j, i, k], y)
        new[j, i] = updated(finish, E[j, i], [first, second], W, b)
    return new


def count_triangles(rule, labels, classes):
    counts, L = [0] * classes, labels.tolist()
    for a, b in combinations(range(len(L)), 2):
        for k in set(range(len(L))) - {a, b}:
            for c in range(classes):
                legs, third = [L[a][k], L[k][b]], L[a][b]
                counts[c] += {
                    "lesson": legs == [c, c] and third == c,
                    "broken": legs == [c, c] and third not in (c, -1),
                    "mixed": third == c and legs.count(c) == 1 and -1 not in legs,
                    "isolated": third == c and c not in legs,
                }[rule]
    return counts


def square_detours(total, E):
    new = torch.zeros_like(E)
    for j, i in permutations(range(len(E)), 2):
        for d in range(E.shape[2]):
            others = permutations(set(range(len(E))) - {i, j}, 2)
            if ways := [[E[j, k, d], E[k, m, d], E[m, i, d]] for k, m in others]:
                each, over_all = {
                    "product": (math.prod, mean),
                    "weakest link": (min, max),
                    "shortest": (sum, min),
                }[total]
                new[j, i, d] = over_all([each(way) for way in ways])
    return new


def move_boxes(turn, zoom, boxes):
    """By turning a picture of each box, 20 pixels wide, and looking where it went."""
    found = []
    for x1, y1, x2, y2 in (20 * boxes).round().int().tolist():
        picture = torch.zeros(20, 20)
        picture[y1:y2, x1:x2] = 1
        quarters = {"anticlockwise": 1, "upside down": 2, "clockwise": 3}
        ys, xs = (
            (picture.flip(1) if turn == "lesson" else picture.rot90(quarters[turn]))
            .nonzero()
            .T.tolist()
        )
        low, high = {"lesson": (0, 20), "middle": (5, 15), "corner": (0, 16)}[zoom]
        found.append(
            [
                min(1, max(0, (x - low) / (high - low)))
                for x in (min(xs), min(ys), max(xs) + 1, max(ys) + 1)
            ]
        )
    return found


def contrast(likeness, rivals, first, second, tau):
    z = {
        (view, n): x / x.norm()
        for view, rows in enumerate([first, second])
        for n, x in enumerate(rows)
    }
    each = []
    for me in z:
        twin = (1 - me[0], me[1])
        s = {}
        for k in z:
            c = z[me] @ z[k]
            s[k] = {
                "lesson": c,
                "distance": -((z[me] - z[k]).norm() ** 2),
                "cubed": c**3,
                "margin": c - 0.3 * (k == twin),
            }[likeness] / tau
        own = [k for k in z if k[0] == me[0] and k != me]
        other = [k for k in z if k[0] != me[0]]
        counted = {
            "lesson": own + other,
            "other view": other,
            "decoupled": [k for k in own + other if k != twin],
            "own view": [twin, *own],
        }
        each.append(math.log(sum(s[k].exp() for k in counted[rivals])) - s[twin])
    return mean(each)


def total_loss(average, mix, pair_losses, labels, class_weights, K, lam):
    pairs = [
        (c, float(class_weights[c] * x)) for x, c in zip(pair_losses, labels.tolist()) if c != -1
    ]
    products, R = sorted(x for _, x in pairs), 0
    if pairs:
        R = {
            "lesson": mean(products),
            "by weight": sum(products) / sum(class_weights[c] for c, _ in pairs),
            "by class": mean([mean([x for c, x in pairs if c == one]) for one in dict(pairs)]),
            "worst half": mean(products[len(products) // 2 :]),
        }[average]
    return {
        "lesson": R + lam * K,
        "blend": (1 - lam) * R + lam * K,
        "log": R + lam * math.log(1 + K),
    }[mix]


def mined_contrast(kept, first, second, tau, count):
    each = []
    for views in (first, second), (second, first):
        for n, (me, twin) in enumerate(zip(*views)):
            others = sorted(
                (cos(me, x) / tau for view in views for k, x in enumerate(view) if k != n),
                reverse=True,
            )
            some = {
                "hardest": others[:count],
                "easiest": others[::-1][:count],
                "semi-hard": others[1:][:count],
            }[kept]
            each.append(-softmax(dict(enumerate([cos(me, twin) / tau, *some])))[0].log())
    return mean(each)


def gate(share, mix, side, clip, alpha, tau):
    def bar(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()

    t = float(alpha / tau)
    mu = {
        "lesson": 1 / (1 + math.exp(-t)),
        "softsign": (1 + t / (1 + abs(t))) / 2,
        "bell": 1 / (1 + t * t),
        "arctan": 0.5 + math.atan(t) / math.pi,
    }[share]
    middle, rows = mean([bar(x) for x in clip]), []
    for V, C in zip(side, clip):
        theirs = {"lesson": bar(C), "scaled": V * bar(C), "pooled": bar(C) - middle}
        rows.append(
            bar(V) + (1 - mu) * (bar(C) - V) if mix == "added" else mu * V + (1 - mu) * theirs[mix]
        )
    return torch.stack(rows)


def decode(score, heard, pairs, patches, allowed):
    rows = []
    for u, may in zip(pairs, allowed):
        scores = {}
        for n in may.nonzero().flatten().tolist():
            v, d = patches[n], len(u)
            scores[n] = {
                "lesson": u @ v / d**0.5,
                "cosine": 5 * cos(u, v),
                "distance": -((u - v).norm() ** 2) / d,
                "additive": sum((u + v).tanh()),
            }[score]
        new = u
        for n, a in softmax(scores).items():
            v = patches[n]
            new = (
                new
                + a * {"lesson": v, "news": (v - u) / 2, "scaled": u * v, "squared": a * v}[heard]
            )
        rows.append(new)
    return torch.stack(rows)


def fuse(logit, blend, pairs, s, W_u, W_clip, b):
    rows = []
    for u in pairs:
        x = {
            "lesson": W_u @ u + W_clip @ s,
            "product": (W_u @ u) * (W_clip @ s),
            "compared": W_u @ (u - s) + W_clip @ (u * s),
            "chained": W_u @ (u + (W_clip @ s).tanh()),
        }
        z = (x[logit] + b).sigmoid()
        z = z.mean() if blend == "one share" else z
        rows.append(
            u + z * s
            if blend == "added"
            else z * u + (1 - z) * (torch.where(u > s, u, s) if blend == "larger" else s)
        )
    return torch.stack(rows)


def nearby_patches(where, boxes, side, margin):
    def within(patch, *some):
        x, y = (patch % side + 0.5) / side, (patch // side + 0.5) / side
        x1, y1, x2, y2 = zip(*(boxes[n].tolist() for n in some))
        return min(x1) - margin < x < max(x2) + margin and min(y1) - margin < y < max(y2) + margin

    rows = []
    for pair in combinations(range(len(boxes)), 2):
        barred = {"union": [], "between": pair, "private": set(range(len(boxes))) - set(pair)}[
            where
        ]
        rows.append(
            [within(n, *pair) and not any(within(n, k) for k in barred) for n in range(side * side)]
        )
    return rows


def pick_words(likeness, taken, summary, embeddings, keep):
    def badness(n):
        e = embeddings[n]
        return {
            "lesson": -cos(summary, e),
            "centred": -cos(summary, e - mean(embeddings)),
            "nearest": (e - summary).norm(),
            "city blocks": sum(abs(e - summary)),
        }[likeness]

    order = sorted(range(len(embeddings)), key=badness)
    places = {
        "lesson": range(keep),
        "every other": range(0, 2 * keep, 2),
        "with the worst": [*range(keep - 1), -1],
    }
    return [order[n] for n in places[taken]]


def trim(victim, tie, costs, room):
    kept = [len(words) for words in costs]
    while sum(sum(words[:n]) for words, n in zip(costs, kept)) > room and max(kept) > 1:
        ranks = []
        for place, (words, n) in enumerate(zip(costs, kept)):
            size = {
                "lesson": n,
                "dearest list": sum(words[:n]),
                "dearest word": words[n - 1],
                "shortest": -n,
            }[victim]
            ranks.append((n > 1, size, -place if tie == "first" else place))
        kept[ranks.index(max(ranks))] -= 1
    return kept


def prompt_mask(heard, parents):
    mask = [[False] * len(parents) for _ in parents]
    for token in range(len(parents)):
        above, steps = token, 0
        while above != -1:
            rule = {
                "lesson": True,
                "window": steps <= 2 or above == 0,
                "dilated": steps % 2 == 1,
                "doubling": steps in (1, 2, 4, 8, 16),
            }
            mask[token][above] = steps == 0 or rule[heard]
            above, steps = parents[above], steps + 1
    return mask


def prompt_logits(logit, pairs, prompts, scale):
    def one(u, own, c):
        rival = max(cos(u, T) for n, T in enumerate(own) if n != c)
        T = own[c]
        return {
            "lesson": cos(u, T),
            "centred": cos(u, T - mean(own)),
            "rival": cos(u, T) - rival,
            "shadow": u @ T / (T @ T),
        }[logit]

    return [
        [float(scale * one(u, own, c)) for c in range(len(own))] for u, own in zip(pairs, prompts)
    ]


def varied_words(likeness, summary, embeddings, keep, penalty):
    def worth(n):
        cosines = [cos(embeddings[n], embeddings[k]) for k in picked] or [0]
        return (
            cos(summary, embeddings[n])
            - penalty
            * {"highest": max(cosines), "mean": mean(cosines), "last": cosines[-1]}[likeness]
        )

    picked = []
    for _ in range(keep):
        picked.append(max(set(range(len(embeddings))) - set(picked), key=worth))
    return picked
