"""What each assignment blanks, and the typical mistakes that its grader recognises.

Never given to students: the mistakes quote the solutions. A mistake is (text of the real function,
what a student might write instead, what to tell them). The grader runs each one, and gives its
hint to any answer that computes the same thing.
"""

ASSIGNMENTS = {
    1: {
        "confusion": [
            ("labels * classes + predicted", "predicted * classes + labels",
             "The matrix is transposed: rows are the true classes."),
        ],
        "recall": [
            ("confusion(predicted, labels,", "confusion(labels, predicted,",
             "That is precision. Divide by the pairs that truly are in the class."),
            ("else None", "else 0.0", "A class with no pair has no recall: give None, not 0."),
            ("100 * ", "", "Give a percentage."),
        ],
        "mean_average_precision": [
            ("np.unique(labels)", "range(probabilities.shape[1])",
             "A class that is absent from the labels must be left out of the mean."),
            ("probabilities[:, c])", "probabilities[:, c] - 1e-9 * np.arange(len(labels)))",
             "Ties are being broken by position. Equal probabilities pass a threshold together."),
            ("100 * ", "", "Give a percentage."),
        ],
        "focal_loss": [
            (".sum(1)", ".mean(1)", "Eq. 9 sums over the classes; this is their mean."),
            ("F.logsigmoid(-right)", "F.logsigmoid(right)",
             "The factor is (1 - p)^γ; p^γ turns the easy answers up."),
            ("balance * focus", "alpha * focus", "The other classes are weighted by 1 - α."),
            ("(gamma * F.logsigmoid(-right))", "(gamma * F.logsigmoid(-right.detach()))",
             "The factor (1 - p)^γ is part of the loss: do not detach it."),
        ],
        "inverse_frequency": [
            ("present.sum()", "classes", "Count only the classes that are present."),
        ],
    },
    2: {
        "masked_softmax": [
            ("scores.masked_fill(~mask, torch.finfo(scores.dtype).min)", "scores",
             "The padding takes part in the softmax, so the real weights sum to less than one."),
            ("torch.finfo(scores.dtype).min", "-torch.inf", "A row with nothing in it gives NaN."),
            (" * mask", "", "A row with nothing in it gets equal weights; they should be zero."),
            ("softmax(dim)", "softmax(-1)", "The softmax runs over the last axis, not over dim."),
        ],
        "weigh": [
            ("(weights[:, :, None] * slices).flatten(1)",
             "weights.repeat(1, x.shape[1] // weights.shape[1]) * x",
             "The heads are interleaved. Head 0 owns the first D / H channels."),
        ],
        "softmax_over_senders": [
            ("dim=1", "dim=2", "The weights sum to one over the receivers i, not the senders j."),
            ("F.leaky_relu(scores)", "scores", "The leaky ReLU of Eq. 4 is missing."),
            ("masked_softmax(dense, graph.is_edge[..., None], dim=1)", "dense.softmax(1)",
             "Padding and the diagonal are not masked, so they take some of the weight."),
        ],
        "sum_over_senders": [
            ("graph.target", "graph.source", "Messages arrive at graph.target, not graph.source."),
        ],
        "NodeEdgeStep.attend": [
            ("graph.target", "graph.source", "Eq. 4 scores an edge beside its receiver, N_i."),
            ("[edges, nodes[graph.target]]", "[nodes[graph.target], edges]", "The edge is first."),
        ],
        "NodeEdgeStep.update_nodes": [
            ("[heard, nodes]", "[nodes, heard]", "In Eq. 5 the sum comes first, then N_i."),
            ("F.leaky_relu", "F.relu", "σ is the leaky ReLU."),
        ],
        "NodeEdgeStep.update_edges": [
            ("alpha[graph.reverse]", "alpha", "N_j is weighted by α_ij, that of the reverse edge."),
            ("[ends, edges]", "[edges, ends]", "In Eq. 6 the people come first, then the edge."),
        ],
    },
    3: {
        "TriangleStep.attend": [
            ("dim=3", "dim=2", "The weights sum to one over i, not over k."),
            ("ki.transpose(1, 2)", "ki", "The second leg is read as i -> k; it is k -> i."),
            ("graph.is_triangle[", "graph.is_edge[..., None][",
             "k is not masked: padding, i and j all count as third people."),
            (" + self.f_TRA.bias", "", "f_TRA's bias is missing; the leaky ReLU makes it matter."),
            ("F.leaky_relu(scores)", "scores", "The leaky ReLU of Eq. 7 is missing."),
        ],
        "TriangleStep.update_edges": [
            ("bkihd", "bikhd", "The second leg is read as i -> k; it is k -> i."),
            ("[jk, ki, edges]", "[edges, jk, ki]", "The order is j -> k, k -> i, then the edge."),
            ("F.leaky_relu", "", "The leaky ReLU of Eq. 8 is missing."),
        ],
    },
    4: {
        "flip": [
            ("[1 - x2, y1, 1 - x1, y2]", "[1 - x1, y1, 1 - x2, y2]",
             "The boxes are inverted: in a mirror, the right edge becomes the left."),
            ("[1 - x2, y1, 1 - x1, y2]", "[x1, y1, x2, y2]", "The boxes did not move."),
        ],
        "node_contrastive_loss": [
            (".masked_fill(itself, -torch.inf)", "", "A node is counted among its own negatives."),
            ("-torch.inf", "0", "A node's own score is 0, but exp(0) still counts. Remove it."),
            ("F.normalize(torch.cat([first, second]), dim=1)", "torch.cat([first, second])",
             "These are dot products. Normalise the vectors to get cosines."),
            ("/ tau", "* tau", "Divide by τ."),
            ("similarity, twin)", "similarity[: len(first)], twin[: len(first)])",
             "Only the first view's nodes look for their twins; Eq. 10 averages over all 2n."),
        ],
        "TRGAT.loss": [
            ("known.sum().clamp(min=1)", "len(labels)", "Divide by the labelled pairs only."),
            ("known * focal_loss", "focal_loss", "Unlabelled pairs must not count."),
            ("class_weights[labels] * each", "each", "The class weights are ignored."),
            ("s.contrast * ", "", "λ is missing from Eq. 12."),
            ("out.people.chunk(2)", "out.people[::2], out.people[1::2]",
             "The views are not interleaved: the first half of the rows is the first view."),
        ],
    },
    5: {
        "Gate.share": [("/ self.tau", "", "Eq. 2 divides α by τ.")],
        "Gate.forward": [
            ("mu * side + (1 - mu) * clip", "(1 - mu) * side + mu * clip",
             "μ is the side network's share."),
            ("standardise(clip)", "clip", "Standardise CLIP's state first."),
            ("self.share()", "self.share().item()", "μ became a plain number, so α cannot learn."),
        ],
        "Branch.forward": [
            ("range(5)", "range(4)", "There is a fifth state, after the last layer."),
            ("(x, sees)", "(x)", "The mask is not passed on, so text can see its future."),
        ],
        "CIR.relate": [
            (", graph.is_person[:, None]", "", "People attend to the padding."),
            ("[people[graph.source], people[graph.target]]",
             "[people[graph.target], people[graph.source]]", "The edge's source comes first."),
        ],
        "ContextDecoder.forward": [
            ("edges + seen", "seen", "The residual around the attention is missing."),
            ("self.norm(edges)", "edges", "Normalise the queries before the attention."),
            ("memory, padding,", "memory, None,", "The memory's padding is not masked."),
        ],
        "GlobalFusion.forward": [
            ("z * edges + (1 - z) * summary", "(1 - z) * edges + z * summary",
             "z is the pair's share."),
        ],
    },
    6: {
        "cosine": [
            ("F.normalize(b.to(a.dtype), dim=-1)", "b", "Only one vector is normalised."),
            ("dim=-1", "dim=1", "Normalise along the last axis; F.normalize defaults to axis 1."),
        ],
        "top_words": [
            ("cosine(summary, embeddings)", "(embeddings @ summary)",
             "The words are ranked by dot product, which favours long vectors."),
            ("topk(keep)", "topk(keep, largest=False)", "Those are the worst words."),
        ],
        "fit_words": [
            ("longest.pop()", "longest.pop(0)", "The best word is dropped; drop the last."),
            ("reversed(words.values())", "words.values()", "Of equally long lists, cut the later."),
            ("list(some)", "some", "The caller's lists were changed. Copy them."),
        ],
        "tree_mask": [
            (".tril()", "", "Tokens see later tokens on their path."),
            ("sees.tril()", "torch.ones_like(sees).tril()", "Tokens see other prompts' branches."),
        ],
        "contrast_with_prompts": [
            ("scale * ", "", "The scale is missing."),
            ("cosine(edges[:, None], prompts)", "(edges[:, None] * prompts).sum(-1)",
             "These are dot products, not cosines."),
        ],
    },
}  # fmt: skip
EXTENSIONS = {
    1: "calibration_error",
    2: "strongest_senders",
    3: "square_detours",
    4: "hard_negative_loss",
    5: "nearby_patches",
    6: "varied_words",
}
