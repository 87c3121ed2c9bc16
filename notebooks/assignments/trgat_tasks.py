"""Assignments 1 to 4, with their references. Keep this file from students if you can."""

import torch
from task import LESSON, Numbers, Task

# fmt: off
# --------------------------------------------------------------------------------------------------
# 1. Metrics and the focal loss
# --------------------------------------------------------------------------------------------------


def answered(x: Numbers, pairs: int, present: int, classes: int, unlabelled: int = 0) -> tuple:
    """Each class that is present is a label and an answer at least once."""
    labels = torch.cat([torch.arange(present), x.whole(0, present - 1, pairs - present)])
    predicted = torch.cat([x.whole(0, present - 1, pairs - present), torch.arange(present)])
    labels = torch.cat([labels, torch.full([unlabelled], -1)])
    return torch.cat([predicted, x.whole(0, present - 1, unlabelled)]), labels, classes


def ranked(x: Numbers, pairs: int, tied: bool) -> tuple:
    scores = x.whole(1, 3, pairs) / 4 if tied else x(pairs)
    return scores, torch.cat([torch.tensor([1, 0]), x.whole(0, 1, pairs - 2)]).bool()


def classified(x: Numbers, pairs: int, alpha: float, size: float = 1) -> tuple:
    return size * x(pairs, 3), x.whole(0, 2, pairs), alpha, 2.0


def confident(x: Numbers, pairs: int, bins: int) -> tuple:
    first = (2 * x.whole(25, 49, pairs) + 1.5) / 100  # never on a bin's edge
    return torch.stack([first, 1 - first], dim=1), x.whole(0, 1, pairs), bins


class_scores = Task(
    "class_scores(predicted, labels, classes)",
    "(pairs,), (pairs,), C -> (C,) percentages",
    """
    For a class, let TP count the pairs that have it as both label and answer, FP those that have
    it only as the answer, and FN those that have it only as the label. Pairs whose label is −1
    count nowhere. Give each class's @score@, in percent. Where the denominator is 0, give @empty@.
    """,
    """
    known = labels >= 0
    is_label = labels[known, None] == torch.arange(classes)
    is_answer = predicted[known, None] == torch.arange(classes)
    TP = (is_label & is_answer).sum(0)
    FP = is_answer.sum(0) - TP
    FN = is_label.sum(0) - TP
    above, below = @score@
    return torch.where(below > 0, 100 * above / below, @empty@)
    """,
    {
        "score": {
            LESSON: ("recall, TP / (TP + FN)", "TP, TP + FN"),
            "f1": ("F1 score, 2 TP / (2 TP + FP + FN)", "2 * TP, 2 * TP + FP + FN"),
            "f2": ("F2 score, 5 TP / (5 TP + FP + 4 FN)", "5 * TP, 5 * TP + FP + 4 * FN"),
            "jaccard": ("Jaccard index, TP / (TP + FP + FN)", "TP, TP + FP + FN"),
        },
        "empty": {LESSON: ("−1", "-1"), "zero": ("0", "0"), "full": ("100", "100")},
    },
    {
        "every class occurs": (4, lambda x: [answered(x, n, c, c) for n, c in [(3, 2), (5, 2), (12, 4)]]),
        "a class is missing": (2, lambda x: [answered(x, n, 2, 3) for n in (3, 8)]),
        "some pairs have no label": (2, lambda x: [answered(x, n, 2, 2, 2) for n in (3, 8)]),
    },
    [("100 * above", "above", "Give a percentage."),
     ("labels >= 0", "labels >= -1", "An answer for an unlabelled pair is being counted as a mistake.")],
)

ranking_score = Task(
    "ranking_score(scores, is_member)",
    "(pairs,), (pairs,) of booleans -> a number from 0 to 1",
    """
    Take each *distinct* score as a threshold, from the highest down, so that equal scores pass
    together. $P_k$ and $R_k$ are the precision and the recall of the pairs at or above threshold
    $k$, and $R_0 = 0$. There is always a member and a non-member. Give @score@.
    """,
    """
    thresholds = scores.unique().flip(0)
    passed = scores >= thresholds[:, None]  # (thresholds, pairs)
    found = (passed & is_member).sum(1)
    P = found / passed.sum(1)
    R = found / is_member.sum()
    gained = R.diff(prepend=torch.zeros(1))
    return @score@
    """,
    {"score": {
        LESSON: (r"the average precision, $\sum_k (R_k - R_{k-1}) P_k$", "(gained * P).sum()"),
        "interpolated": (r"the interpolated average precision, $\sum_k (R_k - R_{k-1}) \max_{m \ge k} P_m$",
                         "(gained * P.flip(0).cummax(0).values.flip(0)).sum()"),
        "trapezoid": (r"the area by trapezoids, $\sum_k (R_k - R_{k-1}) (P_k + P_{k-1}) / 2$, with $P_0 = 1$",
                      "(gained * (P + torch.cat([torch.ones(1), P[:-1]])) / 2).sum()"),
        "best f1": ("the best F1 score of any threshold, $2 P_k R_k / (P_k + R_k)$, which is 0 where both are 0",
                    "(2 * P * R / (P + R).clamp(min=1e-9)).max()"),
        "at half": (r"the highest $P_k$ among the thresholds with $R_k \ge 0.5$", "P[R >= 0.5].max()"),
    }},
    {
        "no ties": (5, lambda x: [ranked(x, n, False) for n in (2, 3, 4, 6, 15, 16)]),
        "ties": (3, lambda x: [ranked(x, n, True) for n in (2, 3, 4, 6, 15, 16)]),
    },
    [("thresholds = scores.unique()", "scores = scores - 1e-4 * torch.arange(len(scores)); thresholds = scores.unique()",
      "Ties are being broken by position. Equal scores pass a threshold together.")],
    by_hand=(torch.tensor([0.9, 0.7, 0.4, 0.4, 0.4]), torch.tensor([False, True, True, True, False])),
)

rare_loss = Task(
    "rare_loss(logits, labels, alpha, gamma)",
    "(pairs, C), (pairs,), two numbers -> (pairs,)",
    r"""
    Each class is a yes-or-no question, and the sigmoid of its logit is the probability of yes. Let
    $p_c$ be the probability of the right answer. The question costs $-\alpha_c\, w_c \log p_c$,
    where $\alpha_c$ is `alpha` for the labelled class and `1 - alpha` for the others, and @focus@.
    A pair's loss is @total@. It must stay finite and exact for logits of ±200; see `F.logsigmoid`.
    """,
    """
    is_class = F.one_hot(labels, logits.shape[1]).bool()
    log_p = F.logsigmoid(torch.where(is_class, logits, -logits))
    p = log_p.exp()
    balance = torch.where(is_class, alpha, 1 - alpha)
    w = @focus@
    costs = -balance * w * log_p
    own = (costs * is_class).sum(1)
    others = costs * ~is_class
    return @total@
    """,
    {
        "focus": {
            LESSON: (r"$w_c = (1 - p_c)^\gamma$", "(1 - p) ** gamma"),
            "power": (r"$w_c = 1 - p_c^{\,\gamma}$", "1 - p**gamma"),
            "asymmetric": (r"$w_c$ is 1 for the labelled class and $(1 - p_c)^\gamma$ for the others",
                           "torch.where(is_class, 1, (1 - p) ** gamma)"),
            "decay": (r"$w_c = e^{-\gamma p_c}$", "(-gamma * p).exp()"),
        },
        "total": {
            LESSON: ("the sum of its questions' costs", "own + others.sum(1)"),
            "worst": ("the labelled class's cost plus the highest of the others' costs", "own + others.amax(1)"),
            "mean": ("the labelled class's cost plus the mean of the others' costs",
                     "own + others.sum(1) / (logits.shape[1] - 1)"),
        },
    },
    {
        "alpha is a half": (4, lambda x: [classified(x, n, 0.5) for n in (1, 5)]),
        "any alpha": (2, lambda x: [classified(x, n, 0.3) for n in (1, 5)]),
        "huge logits": (2, lambda x: [classified(x, n, 0.5, 100) for n in (1, 6)]),
    },
    [("alpha, 1 - alpha", "alpha, alpha", "The other classes are weighted by 1 - alpha."),
     ("log_p = F.logsigmoid(", "log_p = (lambda z: z.sigmoid().log())(", "log(sigmoid) underflows; see F.logsigmoid.")],
    lambda x, n: classified(x, n, 0.5),
    {"gradients": 2},
)

calibration_error = Task(
    "calibration_error(probabilities, labels, bins)",
    "(pairs, C), (pairs,), a count -> a number from 0 to 1",
    """
    A pair's confidence is its highest probability. Sort the pairs into `bins` equal intervals of
    confidence from 0 to 1, with 1 in the last. A bin's gap is the absolute difference between its
    mean confidence and its share of right answers; empty bins have none. Give @total@.
    """,
    """
    confidence, answer = probabilities.max(1)
    in_bin = F.one_hot((confidence * bins).long().clamp(max=bins - 1)).float()
    in_bin = in_bin[:, in_bin.any(0)]
    gaps = ((confidence - (answer == labels).float()) @ in_bin / in_bin.sum(0)).abs()
    shares = in_bin.mean(0)
    return @total@
    """,
    {"total": {
        "expected": ("the mean gap, with each bin weighted by its number of pairs", "(shares * gaps).sum()"),
        "largest": ("the largest gap", "gaps.max()"),
        "root": ("the root of the mean squared gap, with each bin weighted by its number of pairs",
                 "(shares * gaps**2).sum().sqrt()"),
    }},
    {
        "one bin": (2, lambda x: [confident(x, n, 1) for n in (1, 4)]),
        "several bins": (3, lambda x: [confident(x, n, 10) for n in (2, 4, 20)]),
        "certainty": (1, lambda x: [(torch.tensor([[1.0, 0], [0.8, 0.2]]), torch.tensor([1, 0]), 4)]),
    },
)

# --------------------------------------------------------------------------------------------------
# 2. Node and edge attention
# --------------------------------------------------------------------------------------------------

HEADS = "Each head's weight multiplies its own run of D / H channels."
LINEAR = "$f(x) = Wx + b$"


def finish(old: str) -> dict:
    """The ways to make a new node or edge from y and from the old one, whose symbol is given."""
    return {
        LESSON: (r"\mathrm{leaky\_relu}(y)", "F.leaky_relu(y)"),
        "residual": (rf"{old} + \mathrm{{leaky\_relu}}(y)", "old + F.leaky_relu(y)"),
        "tanh": (r"\tanh y", "y.tanh()"),
        "gated": (rf"{old} \odot \mathrm{{sigmoid}}(y)", "old * y.sigmoid()"),
    }


def is_edge(n: int) -> torch.Tensor:
    return ~torch.eye(n, dtype=torch.bool)


def standing(x: Numbers, n: int, heads: int, alone: bool = False) -> tuple:
    """Two share each of the first places, so that by any rule everyone hears someone; or not."""
    places = torch.tensor([0.0, 3.0]).repeat(n)[:n] + torch.arange(n) // 4
    if alone:
        places = torch.tensor([0.0, 1, 9, 10, 20][:n] if n != 3 else [0.0, 1, 1])
    return x(n, n, heads), places


def talking(x: Numbers, n: int, dim: int, heads: int, bias: bool = False) -> tuple:
    alpha = x.weights(is_edge(n), heads)
    return x(n, dim), x(n, n, dim), alpha, x(dim, 2 * dim) / 2, x(dim) if bias else torch.zeros(dim)


def linear_parts(inputs) -> dict:
    return {
        "one head": (4, lambda x: [inputs(x, n, d, 1) for n, d in [(3, 1), (4, 2)]]),
        "several heads": (2, lambda x: [inputs(x, n, d, 2) for n, d in [(3, 2), (4, 4)]]),
        "the bias": (1, lambda x: [inputs(x, n, d, 1, True) for n, d in [(3, 1), (4, 2)]]),
    }


NO_BIAS = (" + b", "", "The bias is missing.")
INTERLEAVED = ("repeat_interleave(D // H, dim=-1)", "tile(D // H)", "The heads are interleaved. Head 0 owns the first D / H channels.")

listen = Task(
    "listen(scores, places)",
    "scores (n, n, H) as [j, i, head], and where each person stands, (n,) -> (n, n, H)",
    r"""
    Person $i$ hears @who@. Give $\alpha_{ji}$, the softmax of @squash@ over those senders $j$, where
    $s_{ji}$ is the score. All other weights are 0, also for a person who hears nobody.
    """,
    """
    n = len(places)
    apart = (places[:, None] - places[None, :]).abs()  # [j, i]
    hears = (~torch.eye(n, dtype=torch.bool) & (@who@))[:, :, None]
    return (@squash@).masked_fill(~hears, -1e9).softmax(dim=0) * hears
    """,
    {
        "who": {
            LESSON: ("everyone else", "apart >= 0"),
            "near": ("the others who stand less than 2 away", "apart < 2"),
            "far": ("those who stand more than 2 away", "apart > 2"),
            "left": ("the others whose place is not greater than $i$'s own", "places[:, None] <= places[None, :]"),
        },
        "squash": {
            LESSON: ("`F.leaky_relu`$(s_{ji})$", "F.leaky_relu(scores)"),
            "tanh": (r"$2 \tanh s_{ji}$", "2 * scores.tanh()"),
            "mutual": ("$s_{ji} + s_{ij}$", "scores + scores.transpose(0, 1)"),
            "distance": ("$s_{ji}$ minus half of the two people's distance", "scores - apart[:, :, None] / 2"),
        },
    },
    {
        "one head": (4, lambda x: [standing(x, n, 1) for n in (4, 6)]),
        "several heads": (2, lambda x: [standing(x, n, 2) for n in (4, 7)]),
        "someone hears nobody": (2, lambda x: [standing(x, n, 1, alone=True) for n in (1, 3, 5)]),
    },
    [("dim=0", "dim=1", "The weights add up to 1 over the listeners i, not the senders j."),
     (" * hears", "", "A person who hears nobody gets equal weights; they should be 0."),
     ("-1e9", "-torch.inf", "A person who hears nobody gets NaN.")],
    lambda x, n: (x(n, n, 2), torch.cat([standing(x, n - 1, 1)[1], torch.tensor([-5.0])])),
    {"gradients": 1, "speed": 2},
)

update_nodes = Task(
    "update_nodes(nodes, edges, alpha, W, b)",
    "(n, D), (n, n, D), (n, n, H), (D, 2D), (D,) -> (n, D)",
    rf"""
    With $y = f(\,@heard@ \;\Vert\; N_i)$, person $i$ becomes $@finish@$.
    Here {LINEAR}. {HEADS} The diagonal of `alpha` is 0.
    """,
    """
    D, H = edges.shape[-1], alpha.shape[-1]
    a = alpha.repeat_interleave(D // H, dim=-1)  # [j, i, channel]
    heard = (@heard@).sum(0)
    y = torch.cat([heard, nodes], dim=-1) @ W.T + b
    old = nodes
    return @finish@
    """,
    {
        "heard": {
            LESSON: (r"\sum_j \alpha_{ji} E_{ji}", "a * edges"),
            "filtered": (r"\sum_j \alpha_{ji} (E_{ji} \odot N_j)", "a * edges * nodes[:, None]"),
            "balance": (r"\sum_j (\alpha_{ji} E_{ji} - \alpha_{ij} E_{ij})", "a * edges - (a * edges).transpose(0, 1)"),
            "contrast": (r"\sum_j \alpha_{ji} (E_{ij} + N_j - N_i)", "a * (edges.transpose(0, 1) + nodes[:, None] - nodes[None])"),
        },
        "finish": finish("N_i"),
    },
    linear_parts(talking),
    [NO_BIAS, INTERLEAVED, (".sum(0)", ".sum(1)", "The sum runs over the listeners i; it should run over the senders j."),
     ("[heard, nodes]", "[nodes, heard]", "What was heard comes first, and then N_i.")],
    lambda x, n: talking(x, n, 4, 2),
    {"gradients": 1, "speed": 2},
    by_hand=(torch.tensor([[2.0], [1]]), torch.tensor([[[0.0], [1]], [[3], [0]]]),
             torch.tensor([[[0.0], [1]], [[0.5], [0]]]), torch.tensor([[0.5, 0.25]]), torch.zeros(1)),
)

update_edges = Task(
    "update_edges(nodes, edges, alpha, W, b)",
    "(n, D), (n, n, D), (n, n, H), (D, 2D), (D,) -> (n, n, D)",
    rf"""
    With $y = f(\,@ends@ \;\Vert\; E_{{ji}})$, the edge $j \to i$ becomes $@finish@$.
    Here {LINEAR}. {HEADS} The diagonal of the result is not marked.
    """,
    """
    D, H = edges.shape[-1], alpha.shape[-1]
    a = alpha.repeat_interleave(D // H, dim=-1)
    sender = a.transpose(0, 1) * nodes[:, None]  # α_ij N_j
    receiver = a * nodes[None, :]  # α_ji N_i
    y = torch.cat([@ends@, edges], dim=-1) @ W.T + b
    old = edges
    return @finish@
    """,
    {
        "ends": {
            LESSON: (r"(\alpha_{ij} N_j + \alpha_{ji} N_i)", "sender + receiver"),
            "product": (r"(\alpha_{ij} N_j \odot \alpha_{ji} N_i)", "sender * receiver"),
            "difference": (r"(\alpha_{ij} N_j - \alpha_{ji} N_i)", "sender - receiver"),
            "larger": (r"\max(\alpha_{ij} N_j,\ \alpha_{ji} N_i)", "torch.maximum(sender, receiver)"),
        },
        "finish": finish("E_{ji}"),
    },
    linear_parts(talking),
    [NO_BIAS, INTERLEAVED, ("a.transpose(0, 1) *", "a *", "N_j is weighted by α_ij, that of the reverse edge.")],
    lambda x, n: talking(x, n, 4, 2),
    {"gradients": 1, "speed": 2},
    ignores_diagonal=True,
)

sparse_attention = Task(
    "sparse_attention(scores, count)",
    "(n, n, H) as [j, i, head], and a count of at least 1 -> (n, n, H)",
    """
    For each listener $i$ and each head, rank the other people by their score, the highest first.
    Keep @kept@, and take the softmax of the scores over those. All other weights are exactly 0.
    """,
    """
    n = len(scores)
    scores = scores.masked_fill(torch.eye(n, dtype=torch.bool)[:, :, None], -1e9)
    rank = scores.argsort(dim=0, descending=True).argsort(dim=0)  # 0 is the best, n - 1 oneself
    kept = (rank < n - 1) & (@kept@)
    return scores.masked_fill(~kept, -1e9).softmax(dim=0)
    """,
    {"kept": {
        "best": ("the best `count`, or all if there are fewer", "rank < count"),
        "not worst": ("all but the worst `count`, though always the best one", "(rank < n - 1 - count) | (rank == 0)"),
        "both ends": ("the best `count` and also the very worst", "(rank < count) | (rank == n - 2)"),
    }},
    {
        "one head": (3, lambda x: [(x(n, n, 1), c) for n, c in [(3, 1), (4, 1), (5, 2)]]),
        "several heads": (2, lambda x: [(x(5, 5, 2), 2)]),
        "a large count": (1, lambda x: [(x(n, n, 1), 9) for n in (2, 4)]),
    },
)

# --------------------------------------------------------------------------------------------------
# 3. Triangular attention
# --------------------------------------------------------------------------------------------------


def is_triangle(n: int) -> torch.Tensor:
    return is_edge(n)[:, :, None] & is_edge(n)[:, None, :] & is_edge(n)[None, :, :]


def scoring(x: Numbers, n: int, dim: int, heads: int, bias: bool = False) -> tuple:
    n += 2  # an edge needs some detours to choose from
    return x(n, n, dim), x(heads, 3 * dim) / dim, 1 + x(heads) / 4 if bias else torch.zeros(heads)


def detouring(x: Numbers, n: int, dim: int, heads: int, bias: bool = False) -> tuple:
    beta = x.weights(is_triangle(n), heads)
    return x(n, n, dim), beta, x(dim, 3 * dim) / (2 * dim), x(dim) if bias else torch.zeros(dim)


def labelled(x: Numbers, n: int, lowest: int) -> tuple:
    upper = x.whole(lowest, 1, n * n).view(n, n).triu(1)
    return upper + upper.T - torch.eye(n, dtype=torch.long), 2


triangle_weights = Task(
    "triangle_weights(edges, w, b)",
    "(n, n, D), (H, 3D), (H,) -> (n, n, n, H) as [j, i, k, head]",
    r"""
    The edge $j \to i$ scores a third person $k$ as $s = w\,(@legs@) + b$, one number for each head.
    Give $\beta_{jki}$, the softmax of @squash@ over @who@. All other weights are 0, also for $j = i$
    and for an edge with no such $k$. **Note that $k$ is the third axis.**
    """,
    """
    people = torch.arange(len(edges))
    j, i, k = torch.meshgrid(people, people, people, indexing="ij")
    first, second, third = (edges @ part.T for part in w.chunk(3, dim=1))  # each (n, n, H)
    s = @legs@ + b
    allowed = ((j != i) & (k != j) & (k != i) & (@who@))[..., None]
    return (@squash@).masked_fill(~allowed, -1e9).softmax(dim=2) * allowed
    """,
    {
        "legs": {
            LESSON: (r"E_{jk} \Vert E_{ki} \Vert E_{ji}", "first[j, k] + second[k, i] + third[j, i]"),
            "from k": (r"E_{kj} \Vert E_{ki} \Vert E_{ji}", "first[k, j] + second[k, i] + third[j, i]"),
            "to k": (r"E_{jk} \Vert E_{ik} \Vert E_{ij}", "first[j, k] + second[i, k] + third[i, j]"),
            "round": (r"E_{ji} \Vert E_{ik} \Vert E_{kj}", "first[j, i] + second[i, k] + third[k, j]"),
        },
        "squash": {
            LESSON: ("`F.leaky_relu`$(s)$", "F.leaky_relu(s)"),
            "tanh": (r"$2 \tanh s$", "2 * s.tanh()"),
            "near zero": ("$-s^2 / 2$", "-(s**2) / 2"),
            "softplus": ("`F.softplus`$(s)$", "F.softplus(s)"),
        },
        "who": {
            LESSON: ("all third people", "k >= 0"),
            "near": (r"the third people for whom $|k - j| = 1$ or $|k - i| = 1$", "((k - j).abs() == 1) | ((k - i).abs() == 1)"),
            "later": ("the third people whose number is above the lower of $j$ and $i$", "k > torch.minimum(j, i)"),
        },
    },
    linear_parts(scoring) | {"two people, then four": (1, lambda x: [scoring(x, 0, 1, 1), scoring(x, 2, 1, 1)])},
    [NO_BIAS, ("dim=2", "dim=1", "The weights add up to 1 over i, not over k."),
     (" * allowed", "", "An edge with no third person gets equal weights; they should be 0."),
     ("-1e9", "-torch.inf", "An edge with no third person gets NaN.")],
    lambda x, n: scoring(x, n - 2, 64, 2),
    {"gradients": 1, "speed": 3, "memory": 3},
)

triangle_update = Task(
    "triangle_update(edges, beta, W, b)",
    "(n, n, D), (n, n, n, H) as [j, i, k, head], (D, 3D), (D,) -> (n, n, D)",
    rf"""
    With $y = f(\,@legs@ \;\Vert\; E_{{ji}})$, the edge $j \to i$ becomes $@finish@$.
    Here {LINEAR}. {HEADS} `beta` is 0 wherever there is no triangle. The diagonal of the result is
    not marked.
    """,
    """
    E = edges.unflatten(2, (beta.shape[-1], -1))  # (n, n, H, D / H)

    def total(weights, legs, ends):  # Σ_k, where ends is "jk", "kj", "ik" or "ki"
        return torch.einsum(f"jikh,{ends}hd->jihd", weights, legs).flatten(2)

    first, second = @legs@
    y = torch.cat([first, second, edges], dim=-1) @ W.T + b
    old = edges
    return @finish@
    """,
    {
        "legs": {
            LESSON: (r"\sum_k \beta_{jki} E_{jk} \;\Vert\; \sum_k \beta_{jki} E_{ki}", 'total(beta, E, "jk"), total(beta, E, "ki")'),
            "squares": (r"\sum_k \beta_{jki} E_{kj} \;\Vert\; \sum_k \beta_{jki} (E_{ki} \odot E_{ki})",
                        'total(beta, E, "kj"), total(beta, E * E, "ki")'),
            "surprise": (r"\sum_k \beta_{jki} (E_{jk} - E_{ji}) \;\Vert\; \sum_k \beta_{jki} E_{ik}",
                         'total(beta, E, "jk") - (beta.sum(2)[..., None] * E).flatten(2), total(beta, E, "ik")'),
            "both ways": (r"\sum_k \beta_{ikj} E_{jk} \;\Vert\; \sum_k \beta_{jki} (E_{ki} - E_{ik})",
                          'total(beta.transpose(0, 1), E, "jk"), total(beta, E - E.transpose(0, 1), "ki")'),
        },
        "finish": finish("E_{ji}"),
    },
    linear_parts(detouring),
    [NO_BIAS, ("[first, second, edges]", "[edges, first, second]", "The two sums come first, and then the edge.")],
    lambda x, n: detouring(x, n, 64, 2),
    {"gradients": 1, "speed": 3, "memory": 3},
    by_hand=(torch.tensor([[0.0, 1, 2], [1, 0, 1], [3, 2, 0]])[:, :, None], is_triangle(3)[..., None] / 1.0,
             torch.tensor([[0.5, 0.25, -1]]), torch.zeros(1)),
    ignores_diagonal=True,
)

count_triangles = Task(
    "count_triangles(labels, classes)",
    "(n, n), the same both ways, with -1 for no label and on the diagonal; C -> (C,)",
    """
    For each class $c$, count the ways to choose a pair of people $a < b$ and a third person $k$ so
    that @rule@.
    """,
    """
    in_class = (labels == torch.arange(classes)[:, None, None]).float()  # (C, n, n)
    in_other = in_class.sum(0) - in_class
    not_in_class = 1 - torch.eye(len(labels)) - in_class
    return (@rule@).sum((1, 2)) / 2
    """,
    {"rule": {
        LESSON: ("the edges $a$–$k$, $k$–$b$ and $a$–$b$ are all of class $c$", "(in_class @ in_class) * in_class"),
        "broken": ("$a$–$k$ and $k$–$b$ are of class $c$, and $a$–$b$ has another label", "(in_class @ in_class) * in_other"),
        "mixed": ("$a$–$b$ is of class $c$, and of $a$–$k$ and $k$–$b$ one is of class $c$ and one has another label",
                  "(in_class @ in_other + in_other @ in_class) * in_class"),
        "isolated": ("$a$–$b$ is of class $c$, and neither $a$–$k$ nor $k$–$b$ is; they may be unlabelled",
                     "(not_in_class @ not_in_class) * in_class"),
    }},
    {
        "all pairs labelled": (3, lambda x: [labelled(x, n, 0) for n in (3, 3, 4, 7)]),
        "some unlabelled": (2, lambda x: [labelled(x, n, -1) for n in (3, 3, 4, 8)]),
    },
    [(" / 2", "", "Each pair is counted in both orders.")],
    lambda x, n: labelled(x, n, 0),
    {"speed": 2},
)

square_detours = Task(
    "square_detours(edges)",
    "(n, n, D) -> (n, n, D)",
    r"""
    Loops of four people. For the edge $j \to i$, take every ordered choice of two further people
    $k$ and $l$, with all four different. Give @total@, channel by channel, or 0 if there is no such
    choice. Loops are allowed here. The diagonal of the result is not marked.
    """,
    """
    n = len(edges)
    j, i, k, m = torch.meshgrid([torch.arange(n)] * 4, indexing="ij")
    is_loop = ((j != k) & (j != m) & (i != k) & (i != m) & (k != m))[..., None]
    legs = torch.stack([edges[j, k], edges[k, m], edges[m, i]])
    if n < 4:
        return torch.zeros_like(edges)
    return @total@
    """,
    {"total": {
        "product": (r"the mean of $E_{jk} \odot E_{kl} \odot E_{li}$", "(legs.prod(0) * is_loop).sum((2, 3)) / ((n - 2) * (n - 3))"),
        "weakest link": (r"the highest $\min(E_{jk}, E_{kl}, E_{li})$", "legs.amin(0).masked_fill(~is_loop, -1e9).amax((2, 3))"),
        "shortest": (r"the lowest $E_{jk} + E_{kl} + E_{li}$", "legs.sum(0).masked_fill(~is_loop, 1e9).amin((2, 3))"),
    }},
    {
        "four people": (3, lambda x: [(x(4, 4, 1),)]),
        "more people": (2, lambda x: [(x(5, 5, 1),), (x(6, 6, 2),)]),
        "three people, then four": (1, lambda x: [(x(3, 3, 1),), (x(4, 4, 1),)]),
    },
    ignores_diagonal=True,
)

# --------------------------------------------------------------------------------------------------
# 4. Node contrastive learning
# --------------------------------------------------------------------------------------------------


def some_boxes(x: Numbers, n: int, low: int = 0, high: int = 20) -> torch.Tensor:
    corners = [[sorted(x.random.sample(range(low, high + 1), 2)) for _ in "xy"] for _ in range(n)]
    return torch.tensor(corners).transpose(1, 2).flatten(1) / 20


def losses(x: Numbers, pairs: int, unlabelled: int) -> tuple:
    labels = torch.cat([x.whole(0, 2, pairs), torch.full([unlabelled], -1)])
    return 2.1 + x(pairs + unlabelled), labels, torch.tensor([0.5, 2.0, 3.0]), 2.1 + x(1)[0], 0.25


move_boxes = Task(
    "move_boxes(boxes)",
    "(n, 4) as x1, y1, x2, y2 from 0 to 1, with y growing downwards -> (n, 4)",
    """
    A square photo is @turn@@zoom@. Give its people's new boxes, with `x1 <= x2` and `y1 <= y2`.
    """,
    """
    x1, y1, x2, y2 = boxes.unbind(1)
    boxes = torch.stack(@turn@, dim=1)
    return (@zoom@).clamp(0, 1)
    """,
    {
        "turn": {
            LESSON: ("mirrored from left to right", "[1 - x2, y1, 1 - x1, y2]"),
            "clockwise": ("turned a quarter clockwise", "[1 - y2, x1, 1 - y1, x2]"),
            "anticlockwise": ("turned a quarter anticlockwise", "[y1, 1 - x2, y2, 1 - x1]"),
            "upside down": ("turned by half a circle", "[1 - x2, 1 - y2, 1 - x1, 1 - y1]"),
        },
        "zoom": {
            LESSON: ("", "boxes"),
            "middle": (", and then its middle half, from 0.25 to 0.75 both ways, is enlarged to fill the frame. "
                       "Coordinates outside the frame are moved to its edge", "2 * boxes - 0.5"),
            "corner": (", and then the square from 0 to 0.8 both ways is enlarged to fill the frame. "
                       "Coordinates outside the frame are moved to its edge", "boxes / 0.8"),
        },
    },
    {
        "boxes near the middle": (4, lambda x: [(some_boxes(x, n, 5, 15),) for n in (1, 3)]),
        "boxes near the edge": (2, lambda x: [(some_boxes(x, n),) for n in (1, 6)]),
    },
    [(".clamp(0, 1)", "", "Some coordinates lie outside the frame.")],
)

contrast = Task(
    "contrast(first, second, tau)",
    "the same n >= 2 people in two views, (n, d) and (n, d); a number -> a number",
    r"""
    Scale all $2n$ vectors to length 1, and call them $z$. Let $i'$ be the other view of $i$, and
    $s_{ik} = @likeness@ / \tau$. Give the mean over all $2n$ vectors of
    $\log \sum_k e^{s_{ik}} - s_{ii'}$, where $k$ runs over @rivals@.
    """,
    """
    n = len(first)
    z = F.normalize(torch.cat([first, second]), dim=1)
    i, k = torch.meshgrid(torch.arange(2 * n), torch.arange(2 * n), indexing="ij")
    cosines = z @ z.T
    s = (@likeness@) / tau
    is_twin = k == (i + n) % (2 * n)
    same_view = (i < n) == (k < n)
    counted = @rivals@
    return (s.masked_fill(~counted, -1e9).logsumexp(1) - s[is_twin]).mean()
    """,
    {
        "likeness": {
            LESSON: (r"z_i \cdot z_k", "cosines"),
            "distance": (r"-\lVert z_i - z_k \rVert^2", "2 * cosines - 2"),
            "cubed": (r"(z_i \cdot z_k)^3", "cosines**3"),
            "margin": (r"(z_i \cdot z_k, \text{ less } 0.3 \text{ if } k = i')", "cosines - 0.3 * (k == (i + n) % (2 * n))"),
        },
        "rivals": {
            LESSON: ("all vectors but $i$", "k != i"),
            "other view": ("the $n$ vectors of the other view", "~same_view"),
            "decoupled": ("all vectors but $i$ and $i'$", "(k != i) & ~is_twin"),
            "own view": ("$i'$ and the other vectors of $i$'s own view", "is_twin | (same_view & (k != i))"),
        },
    },
    {
        "tau is 1": (6, lambda x: [(x(n, 2, steps=400), x(n, 2, steps=400), 1.0) for n in (2, 3, 5)]),
        "any tau": (2, lambda x: [(x(n, 3), x(n, 3), 0.2) for n in (2, 4)]),
    },
    [("/ tau", "* tau", "Divide by τ."), ("F.normalize(torch.cat([first, second]), dim=1)", "torch.cat([first, second])", "The vectors are not scaled to length 1."),
     (").mean()", ")[:n].mean()", "Only the first view's vectors look for their twins; all 2n should.")],
    lambda x, n: (x(n, 3), x(n, 3), 1.0),
    {"gradients": 2, "speed": 2},
    by_hand=(torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([[1.0, 0], [0, 3]]), 0.5),
)

total_loss = Task(
    "total_loss(pair_losses, labels, class_weights, contrastive, lam)",
    "(pairs,), (pairs,) with -1 for no label, (C,), a tensor of one number, λ -> a number",
    r"""
    Multiply each labelled pair's loss by its class's weight, and ignore the other pairs. The
    relation loss $R$ is @average@; with no labelled pair it is 0. With $K$ for the contrastive
    loss, give $@mix@$.
    """,
    """
    known = labels >= 0
    weights = class_weights[labels[known]]
    each = weights * pair_losses[known]
    counts = labels[known].bincount(minlength=len(class_weights))
    R = @average@ if known.any() else 0
    K = contrastive
    return @mix@
    """,
    {
        "average": {
            LESSON: ("the mean of those products", "each.mean()"),
            "by weight": ("the sum of those products, divided by the sum of the same pairs' weights", "each.sum() / weights.sum()"),
            "by class": ("found by averaging those products within each class that occurs, and then over those classes",
                         "(each / counts[labels[known]]).sum() / (counts > 0).sum()"),
            "worst half": ("the mean of the larger half of those products, with the half rounded up",
                           "each.topk((len(each) + 1) // 2).values.mean()"),
        },
        "mix": {
            LESSON: (r"R + \lambda K", "R + lam * K"),
            "blend": (r"(1 - \lambda) R + \lambda K", "(1 - lam) * R + lam * K"),
            "log": (r"R + \lambda \log(1 + K)", "R + lam * K.log1p()"),
        },
    },
    {
        "all pairs labelled": (4, lambda x: [losses(x, n, 0) for n in (1, 3, 8)]),
        "some unlabelled": (2, lambda x: [losses(x, n, 2) for n in (1, 5)]),
        "none labelled, then all": (1, lambda x: [losses(x, 0, 2), losses(x, 4, 0)]),
    },
    [("labels >= 0", "labels >= 0; labels = labels % 3; known = labels >= 0", "Unlabelled pairs are being counted, as the last class.")],
    lambda x, n: losses(x, n, 0),
    {"gradients": 1},
)

mined_contrast = Task(
    "mined_contrast(first, second, tau, count)",
    "(n, d), (n, d), a number, a count of at least 1 -> a number",
    r"""
    Here $s_{ik} = \cos(z_i, z_k) / \tau$. Rank the $2n - 2$ vectors other than $i$ and its twin $i'$
    by $s_{ik}$, the highest first, and @kept@, or as many as there are. Give the mean over all $2n$
    vectors of $\log \sum_k e^{s_{ik}} - s_{ii'}$, where $k$ runs over those and the twin.
    """,
    """
    n = len(first)
    z = F.normalize(torch.cat([first, second]), dim=1)
    s = z @ z.T / tau
    same_person = torch.eye(n, dtype=torch.bool).repeat(2, 2)
    ranked = s[~same_person].view(2 * n, -1).sort(dim=1, descending=True).values
    twin = torch.cat([s.diag(n), s.diag(-n)])
    return (torch.cat([twin[:, None], @kept@], dim=1).logsumexp(1) - twin).mean()
    """,
    {"kept": {
        "hardest": ("take the first `count`", "ranked[:, :count]"),
        "easiest": ("take the last `count`", "ranked[:, -count:]"),
        "semi-hard": ("skip the first, and take the next `count`", "ranked[:, 1 : 1 + count]"),
    }},
    {
        "a small count": (4, lambda x: [(x(n, 3), x(n, 3), 0.5, c) for n, c in [(2, 1), (3, 2), (5, 3)]]),
        "a large count": (2, lambda x: [(x(n, 3), x(n, 3), 0.5, 20) for n in (2, 4)]),
    },
)

ASSIGNMENTS = {
    1: [class_scores, ranking_score, rare_loss, calibration_error],
    2: [listen, update_nodes, update_edges, sparse_attention],
    3: [triangle_weights, triangle_update, count_triangles, square_detours],
    4: [move_boxes, contrast, total_loss, mined_contrast],
}
