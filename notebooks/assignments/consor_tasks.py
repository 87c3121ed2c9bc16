"""Assignments 5 and 6, with their references. Keep this file from students if you can."""

import torch
from task import LESSON, Numbers, Task
from trgat_tasks import NO_BIAS, some_boxes

# fmt: off
# --------------------------------------------------------------------------------------------------
# 5. Gates and context
# --------------------------------------------------------------------------------------------------


def searching(x: Numbers, pairs: int, patches: int, dim: int, hidden: str = "") -> tuple:
    allowed = torch.ones(pairs, patches, dtype=torch.bool)
    if hidden == "some":
        allowed[torch.arange(pairs), x.whole(0, patches - 1, pairs)] = False
    if hidden == "all":
        allowed[0] = False
    return x(pairs, dim, steps=400), x(patches, dim, steps=400), allowed


def fusing(x: Numbers, pairs: int, r: int, bias: bool = False) -> tuple:
    return x(pairs, r), x(r), x(r, r) / r, x(r, r) / r, x(r) if bias else torch.zeros(r)


gate = Task(
    "gate(side, clip, alpha, tau)",
    "(tokens, dim), (tokens, dim), a tensor of one number, a number -> (tokens, dim)",
    r"""
    With $t = \alpha / \tau$, the side network's share is $\mu = @share@$. Write $V$ for `side`,
    $C$ for `clip`, and $\bar X$ for $X$ with each token standardised, as by `F.layer_norm`.
    Give $@mix@$.
    """,
    """
    t = alpha / tau
    mu = @share@
    V, C = side, clip
    V_bar, C_bar = (F.layer_norm(x, x.shape[-1:]) for x in (side, clip))
    return @mix@
    """,
    {
        "share": {
            LESSON: (r"\mathrm{sigmoid}(t)", "t.sigmoid()"),
            "softsign": (r"\frac12 + \frac{t}{2 + 2|t|}", "0.5 + t / (2 + 2 * t.abs())"),
            "bell": ("1 / (1 + t^2)", "1 / (1 + t**2)"),
            "arctan": (r"\frac12 + \frac1\pi \arctan t", "0.5 + t.atan() / torch.pi"),
        },
        "mix": {
            LESSON: (r"\mu V + (1 - \mu) \bar C", "mu * V + (1 - mu) * C_bar"),
            "added": (r"\bar V + (1 - \mu)(\bar C - V) \text{, where the last } V \text{ is not standardised}", "V_bar + (1 - mu) * (C_bar - V)"),
            "scaled": (r"\mu V + (1 - \mu)(V \odot \bar C)", "mu * V + (1 - mu) * V * C_bar"),
            "pooled": (r"\mu V + (1 - \mu)(\bar C - \text{the mean of } \bar C \text{ over the tokens})",
                       "mu * V + (1 - mu) * (C_bar - C_bar.mean(0))"),
        },
    },
    {
        "tau is 1": (5, lambda x: [(x(n, d), x(n, d), 0.05 + x(1)[0], 1.0) for n, d in [(2, 2), (3, 4)]]),
        "any tau": (2, lambda x: [(x(n, d), x(n, d), 0.005 + x(1)[0] / 10, 0.1) for n, d in [(2, 2), (3, 4)]]),
    },
    [("alpha / tau", "alpha", "α is not divided by τ."), ("(side, clip))", "(side, clip)); C_bar = C", "CLIP's tokens are not standardised.")],
    lambda x, n: (x(n, 4), x(n, 4), torch.tensor(0.7), 1.0),
    {"gradients": 2},
    by_hand=(torch.tensor([[4.0, 8], [2, 0]]), torch.tensor([[10.0, 30], [5, 1]]), torch.tensor(0.1), 0.1),
)

decode = Task(
    "decode(pairs, patches, allowed)",
    "(Q, d), (L, d), and where each pair may look, (Q, L) of booleans -> (Q, d)",
    r"""
    A pair $u$ scores a patch $v$ as $@score@$. Its weights $a_v$ are the softmax of the scores over
    its allowed patches. It becomes $@heard@$. A pair that may look nowhere stays as it is.
    """,
    """
    d = pairs.shape[1]
    scores = @score@
    a = scores.masked_fill(~allowed, -1e9).softmax(dim=1) * allowed
    return @heard@
    """,
    {
        "score": {
            LESSON: (r"u \cdot v / \sqrt d", "pairs @ patches.T / d**0.5"),
            "cosine": (r"5 \cos(u, v)", "5 * F.normalize(pairs, dim=1) @ F.normalize(patches, dim=1).T"),
            "distance": (r"-\lVert u - v \rVert^2 / d", "-(pairs[:, None] - patches).square().sum(2) / d"),
            "additive": (r"\textstyle\sum_c \tanh(u_c + v_c)", "(pairs[:, None] + patches).tanh().sum(2)"),
        },
        "heard": {
            LESSON: (r"u + \sum_v a_v v", "pairs + a @ patches"),
            "news": (r"u + \frac12 \sum_v a_v (v - u)", "pairs + (a @ patches - a.sum(1, keepdim=True) * pairs) / 2"),
            "scaled": (r"u + \sum_v a_v (u \odot v)", "pairs + pairs * (a @ patches)"),
            "squared": (r"u + \sum_v a_v^2\, v", "pairs + a**2 @ patches"),
        },
    },
    {
        "all patches allowed": (4, lambda x: [searching(x, *size) for size in [(1, 2, 2), (3, 5, 4)]]),
        "some hidden": (2, lambda x: [searching(x, *size, "some") for size in [(1, 3, 2), (3, 5, 4)]]),
        "nowhere to look": (2, lambda x: [searching(x, *size, "all") for size in [(1, 2, 2), (3, 5, 4)]]),
    },
    [(".masked_fill(~allowed, -1e9)", "", "Hidden patches take part in the softmax, so the others' weights add up to less than 1."),
     ("-1e9", "-torch.inf", "A pair with nowhere to look gets NaN."), ("softmax(dim=1)", "softmax(dim=0)", "The softmax runs over the pairs, not the patches.")],
    lambda x, n: searching(x, n, n, 4, "all"),
    {"gradients": 2, "speed": 2},
)

fuse = Task(
    "fuse(pairs, summary, W_u, W_clip, b)",
    "(Q, r), (r,), (r, r), (r, r), (r,) -> (Q, r)",
    r"""
    For a pair $u$ and the summary $s$, let $z = \mathrm{sigmoid}(@logit@ + b)$. Give $@blend@$.
    """,
    """
    u, s = pairs, summary
    z = (@logit@ + b).sigmoid()
    return @blend@
    """,
    {
        "logit": {
            LESSON: (r"W_u u + W_{clip}\, s", "u @ W_u.T + s @ W_clip.T"),
            "product": (r"(W_u u) \odot (W_{clip}\, s)", "(u @ W_u.T) * (s @ W_clip.T)"),
            "compared": (r"W_u (u - s) + W_{clip} (u \odot s)", "(u - s) @ W_u.T + (u * s) @ W_clip.T"),
            "chained": (r"W_u (u + \tanh(W_{clip}\, s))", "(u + (s @ W_clip.T).tanh()) @ W_u.T"),
        },
        "blend": {
            LESSON: (r"z \odot u + (1 - z) \odot s", "z * u + (1 - z) * s"),
            "added": (r"u + z \odot s", "u + z * s"),
            "one share": (r"m u + (1 - m) s \text{, where } m \text{ is the mean of that pair's } z",
                          "torch.lerp(s.expand_as(u), u, z.mean(1, keepdim=True))"),
            "larger": (r"z \odot u + (1 - z) \odot \max(u, s)", "z * u + (1 - z) * torch.maximum(u, s)"),
        },
    },
    {
        "no bias": (5, lambda x: [fusing(x, n, r) for n, r in [(1, 2), (3, 4)]]),
        "the bias": (1, lambda x: [fusing(x, n, r, True) for n, r in [(1, 2), (3, 4)]]),
    },
    [NO_BIAS, ("W_u.T", "W_u", "W_u is transposed: W u for a row u is u @ W.T.")],
    lambda x, n: fusing(x, n, 4),
    {"gradients": 1},
)

nearby_patches = Task(
    "nearby_patches(boxes, side, margin)",
    "(n, 4) as x1, y1, x2, y2 from 0 to 1, patches in a row, a fraction -> (pairs, side * side) of booleans",
    """
    Where each pair may look. The pairs are (0, 1), (0, 2), ..., (1, 2), ..., and the patches are
    counted row by row. A union box is the smallest around two boxes. Grow every box by `margin` on all four sides. A patch is allowed if its
    centre lies @where@.
    """,
    """
    steps = (torch.arange(side) + 0.5) / side
    centres = torch.cartesian_prod(steps, steps).flip(1)  # (L, 2): x and y
    a, b = torch.triu_indices(len(boxes), len(boxes), offset=1)
    low, high = boxes[:, None, :2] - margin, boxes[:, None, 2:] + margin
    inside = ((centres > low) & (centres < high)).all(2)  # (n, L)
    in_union = ((centres > torch.minimum(low[a], low[b])) & (centres < torch.maximum(high[a], high[b]))).all(2)
    return @where@
    """,
    {"where": {
        "union": ("in the union box of the pair's two grown boxes", "in_union"),
        "between": ("in the union box of the pair's two grown boxes, but in neither of the two", "in_union & ~inside[a] & ~inside[b]"),
        "private": ("in the union box of the pair's two grown boxes, and in no other person's grown box",
                    "in_union & (inside.sum(0) - inside[a].long() - inside[b].long() == 0)"),
    }},
    {
        "no margin": (4, lambda x: [(some_boxes(x, n), 4, 0.0) for n in (2, 3, 4, 5)]),
        "a margin": (2, lambda x: [(some_boxes(x, n), 4, 0.1) for n in (2, 3, 5)]),
    },
)

# --------------------------------------------------------------------------------------------------
# 6. Prompts and the contrastive classifier
# --------------------------------------------------------------------------------------------------


def vocabulary(x: Numbers, words: int, r: int) -> tuple:
    """Not rounded, or two words' distances could be equal, and their order a matter of luck."""
    rows = torch.tensor([[x.random.uniform(-2, 2) for _ in range(r)] for _ in range(1 + words)])
    return rows[0].clone(), rows[1:].clone()


def costly(x: Numbers, lengths: list[int], spare: int, even: bool = False) -> tuple:
    """even: all words cost the same, so that lists tie."""
    costs = [[1] * n if even else x.random.sample(range(1, 60), n) for n in lengths]
    return costs, max(0, sum(map(sum, costs)) - spare)


def tree(x: Numbers, tokens: int, branching: bool) -> tuple:
    return ([-1] + [x.random.randint(max(0, n - 3), n - 1) if branching else n - 1 for n in range(1, tokens)],)


pick_words = Task(
    "pick_words(summary, embeddings, keep)",
    "(r,), (words, r), a count -> a list of that many row numbers",
    """
    Rank the words by @likeness@, and give @taken@, in that order.
    """,
    """
    likeness = @likeness@
    order = likeness.argsort(descending=True).tolist()
    return @taken@
    """,
    {
        "likeness": {
            LESSON: ("their cosine with the summary, the highest first", "F.cosine_similarity(embeddings, summary[None])"),
            "centred": ("the cosine between the summary and the word's embedding *minus the mean of all the embeddings*, the highest first",
                        "F.cosine_similarity(embeddings - embeddings.mean(0), summary[None])"),
            "nearest": ("their Euclidean distance from the summary, the nearest first", "-(embeddings - summary).norm(dim=1)"),
            "city blocks": ("the sum of their absolute differences from the summary, the lowest first", "-(embeddings - summary).abs().sum(1)"),
        },
        "taken": {
            LESSON: ("the first `keep`", "order[:keep]"),
            "every other": ("the first, the third, the fifth and so on, `keep` in all", "order[::2][:keep]"),
            "with the worst": ("the first `keep - 1`, followed by the very last", "order[: keep - 1] + order[-1:]"),
        },
    },
    {
        "a few words": (3, lambda x: [(*vocabulary(x, n, 2), keep) for n, keep in [(3, 2), (5, 2), (6, 3)]]),
        "many words": (3, lambda x: [(*vocabulary(x, 30, 6), keep) for keep in (1, 7)]),
    },
    [("descending=True", "descending=False", "The ranking is upside down.")],
)

trim = Task(
    "trim(costs, room)",
    "for each word list, its words' numbers of tokens; a count -> how many words each list keeps",
    """
    While all the words together cost more than `room`, drop the last word of one list. A list with
    a single word is left alone, and if all are such, stop. Of the others, choose @victim@; if several
    are level, the @tie@ of them.
    """,
    """
    lists = [list(words) for words in costs]
    while sum(map(sum, lists)) > room and any(len(words) > 1 for words in lists):
        candidates = [words for words in lists if len(words) > 1]
        max(@tie@, key=lambda words: @victim@).pop()
    return [len(words) for words in lists]
    """,
    {
        "victim": {
            LESSON: ("the list with the most words", "len(words)"),
            "dearest list": ("the list that costs most in all", "sum(words)"),
            "dearest word": ("the list whose last word costs most", "words[-1]"),
            "shortest": ("the list with the fewest words", "-len(words)"),
        },
        "tie": {LESSON: ("last", "reversed(candidates)"), "first": ("first", "candidates")},
    },
    {
        "different costs": (4, lambda x: [costly(x, n, s) for n, s in [([1, 2], 1), ([2, 3], 1), ([2, 4, 3], 50), ([5, 3, 4, 2], 90)]]),
        "ties": (2, lambda x: [costly(x, n, s, True) for n, s in [([2, 2], 1), ([3, 3, 3], 2)]]),
        "no room at all, then some": (1, lambda x: [costly(x, [1, 2], 999), costly(x, [2, 4, 3], 50)]),
    },
    [("len(words) > 1", "len(words) > 0", "A list must keep its last word.")],
)

prompt_mask = Task(
    "prompt_mask(parents)",
    "for each of T tokens, the place of the token before it, or -1 -> (T, T) of booleans",
    """
    The tokens form a tree, with token 0 as its root, and a token's *ancestors* are its parent, that
    one's parent, and so on. A row's token hears itself and @heard@.
    """,
    """
    T = len(parents)
    mask = torch.zeros(T, T, dtype=torch.bool)
    for token in range(T):
        ancestors = []  # the nearest first
        while (above := parents[(ancestors or [token])[-1]]) >= 0:
            ancestors.append(above)
        mask[token, [token, *@heard@]] = True
    return mask
    """,
    {"heard": {
        LESSON: ("all its ancestors", "ancestors"),
        "window": ("its two nearest ancestors, and also the root", "(ancestors[:2] + ancestors[-1:])"),
        "dilated": ("its parent, and every second ancestor above that one", "ancestors[::2]"),
        "doubling": ("the ancestors that are 1, 2, 4, 8, ... steps above it",
                     "[x for n, x in enumerate(ancestors, start=1) if n & (n - 1) == 0]"),
    }},
    {
        "one prompt": (3, lambda x: [tree(x, n, False) for n in (2, 3, 4, 6, 10)]),
        "a tree": (4, lambda x: [tree(x, n, True) for n in (3, 5, 8, 16)]),
    },
    [("return mask", "return mask.T", "The mask is transposed: a row is a listener.")],
    by_hand=([-1, 0, 1, 2, 3, 1],),
)

prompt_logits = Task(
    "prompt_logits(pairs, prompts, scale)",
    "(Q, r), each pair's own prompts (Q, C, r), a number -> (Q, C)",
    """
    With $u$ for a pair and $T_c$ for its prompts, give `scale` times @logit@.
    """,
    """
    u = pairs[:, None]
    cosines = F.cosine_similarity(u, prompts, dim=2)
    return scale * (@logit@)
    """,
    {"logit": {
        LESSON: (r"$\cos(u, T_c)$", "cosines"),
        "centred": (r"$\cos(u,\ T_c - \bar T)$, where $\bar T$ is the mean of that pair's prompts",
                    "F.cosine_similarity(u, prompts - prompts.mean(1, keepdim=True), dim=2)"),
        "rival": (r"$\cos(u, T_c)$ minus the highest cosine of $u$ with any *other* of its prompts",
                  "cosines - (cosines[:, None] - 9 * torch.eye(prompts.shape[1])).amax(2)"),
        "shadow": (r"$u \cdot T_c / \lVert T_c \rVert^2$", "(u * prompts).sum(2) / prompts.square().sum(2)"),
    }},
    {
        "scale is 1": (5, lambda x: [(x(q, r), x(q, c, r), 1.0) for q, c, r in [(1, 2, 2), (3, 4, 5)]]),
        "any scale": (1, lambda x: [(x(2, 3), x(2, 3, 3), 20.0)]),
    },
    [("scale * ", "", "The scale is missing.")],
    lambda x, n: (x(n, 4), x(n, n, 4), 1.0),
    {"gradients": 1, "speed": 1},
)

varied_words = Task(
    "varied_words(summary, embeddings, keep, penalty)",
    "(r,), (words, r), a count, a number -> a list of that many row numbers",
    """
    Words that fit the photo without repeating each other. First pick the word with the highest
    cosine with the summary. Then, again and again, pick the unused word for which that cosine, minus
    `penalty` times @likeness@, is highest.
    """,
    """
    words = F.normalize(embeddings, dim=1)
    fit = words @ F.normalize(summary, dim=0)
    picked = [int(fit.argmax())]
    while len(picked) < keep:
        with_picked = words @ words[picked].T  # (words, picked)
        worth = fit - penalty * @likeness@
        worth[picked] = -torch.inf
        picked.append(int(worth.argmax()))
    return picked
    """,
    {"likeness": {
        "highest": ("its highest cosine with a word already picked", "with_picked.amax(1)"),
        "mean": ("its mean cosine with the words already picked", "with_picked.mean(1)"),
        "last": ("its cosine with the word picked last", "with_picked[:, -1]"),
    }},
    {
        "two words": (2, lambda x: [(*vocabulary(x, n, 2), 2, 1.5) for n in (3, 5, 9)]),
        "more words": (4, lambda x: [(*vocabulary(x, n, 4), k, 0.8) for n, k in [(5, 3), (20, 6), (30, 8)]]),
    },
)

ASSIGNMENTS = {
    5: [gate, decode, fuse, nearby_patches],
    6: [pick_words, trim, prompt_mask, prompt_logits, varied_words],
}
