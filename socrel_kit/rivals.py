"""What TRGAT's paper compares itself with: other ways to reason, on the same features."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import socrel
from socrel import Batch, Graph, Output, Settings, kaiming_linear


class GATLayer(nn.Module):
    """The original graph attention (Veličković et al., 2018): each node attends to every node in
    the photo, itself included, and there are no edge features."""

    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.W = nn.Linear(s.dim, s.dim, bias=False)  # each head has its own slice of the outputs
        self.a = nn.Parameter(torch.empty(s.heads, 2 * s.dim // s.heads))
        nn.init.xavier_uniform_(self.W.weight)
        nn.init.xavier_uniform_(self.a)

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> tuple[Tensor, Tensor, dict]:
        h = self.W(nodes).unflatten(1, (len(self.a), -1))  # (P, H, D / H)
        h = graph.dense_people(h)  # (B, N, H, D / H)
        a_i, a_j = self.a.chunk(2, dim=1)  # a · (h_i ‖ h_j) is the sum of two scores
        target_score = (h * a_i).sum(3)[:, None, :]  # (B, 1, i, H)
        source_score = (h * a_j).sum(3)[:, :, None]  # (B, j, 1, H)
        scores = F.leaky_relu(target_score + source_score, 0.2)  # (B, j, i, H)
        alpha = socrel.masked_softmax(scores, graph.is_person[:, :, None, None], dim=1)  # over j
        messages = torch.einsum("bjih,bjhd->bihd", alpha.to(h.dtype), h)  # (B, i, H, D / H)
        new_nodes = F.elu(messages[graph.person_at].flatten(1))  # (P, D)
        return new_nodes, edges, {"alpha": alpha[graph.edge_at]}


class ResidualGATLayer(nn.Module):
    """On a complete graph the original over-smooths: all of a photo's nodes get nearly the same
    vector. Here a residual connection keeps them apart."""

    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.W = kaiming_linear(s.dim, s.dim)
        self.a = nn.Linear(2 * s.dim, s.heads)

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> tuple[Tensor, Tensor, dict]:
        h = self.W(nodes)  # (P, D)
        scores = self.a(torch.cat([h[graph.source], h[graph.target]], dim=1))  # (E, H)
        alpha = socrel.softmax_over_senders(scores, graph)
        messages = socrel.sum_over_senders(socrel.scale_heads(alpha, h[graph.source]), graph)
        return F.leaky_relu(h + messages), edges, {"alpha": alpha}


class GATReasoner(nn.Module):
    """GAT's layers, and then one that builds each pair from its two people."""

    def __init__(self, s: Any, classes: int) -> None:
        super().__init__()
        make_layer = GATLayer if s.gat == "original" else ResidualGATLayer
        self.layers = nn.ModuleList(make_layer(s) for _ in range(s.layers))
        self.fuse = kaiming_linear(2 * s.dim, s.dim)
        self.dropout = nn.Dropout(s.dropout)
        self.classifier = nn.Linear(s.dim, classes)

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Output:
        attention = {}
        for depth, layer in enumerate(self.layers):
            nodes, _, weights = layer(nodes, edges, graph)
            attention[f"alpha{depth}"] = weights["alpha"]
        ends = torch.cat([nodes[graph.source], nodes[graph.target]], dim=1)  # (E, 2D)
        pairs = graph.both_ways(F.leaky_relu(self.fuse(ends)))  # (Q, D)
        return Output(self.classifier(self.dropout(pairs)), nodes, attention)


class PairwiseReasoner(nn.Module):
    """No message passing: each pair is classified from its two nodes and its union box."""

    def __init__(self, s: Settings, classes: int) -> None:
        super().__init__()
        self.fuse = kaiming_linear(3 * s.dim, s.dim)
        self.dropout = nn.Dropout(s.dropout)
        self.classifier = nn.Linear(s.dim, classes)

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Output:
        parts = torch.cat([nodes[graph.source], nodes[graph.target], edges], dim=1)  # (E, 3D)
        pairs = graph.both_ways(F.leaky_relu(self.fuse(parts)))  # (Q, D)
        return Output(self.classifier(self.dropout(pairs)), nodes)


class GR2NLayer(nn.Module):
    """GR2N (Li et al., 2020): a soft graph for each class, and a GRU over their messages."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.W = nn.Linear(dim, classes * dim, bias=False)
        self.a = nn.Conv1d(classes, classes, 2 * dim, groups=classes, bias=False)  # a_c · x_c
        self.gru = nn.GRUCell(dim, dim)

    def ends(self, nodes: Tensor, graph: Graph) -> Tensor:
        m = self.W(nodes).unflatten(1, (-1, nodes.shape[1]))  # (P, C, D): m_i = W_c h_i
        return torch.cat([m[graph.target], m[graph.source]], dim=2)  # (E, C, 2D): m_i ‖ m_j

    def forward(self, nodes: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        ends = self.ends(nodes, graph)
        _, senders = ends.chunk(2, dim=2)  # (E, C, D)
        messages = (self.a(ends).sigmoid() * senders).sum(1)  # (E, D): Σ_c s_ij m_j
        nodes = self.gru(socrel.sum_over_senders(messages, graph), nodes)
        return nodes, self.a(self.ends(nodes, graph))[:, :, 0]


class GR2NReasoner(nn.Module):
    """One update, after which the strength of each class's edge is that class's logit."""

    def __init__(self, s: Settings, classes: int) -> None:
        super().__init__()
        self.gr2n = GR2NLayer(s.dim, classes)

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Output:
        nodes, scores = self.gr2n(nodes, graph)
        return Output(graph.both_ways(scores), nodes)


REASONERS = {
    "gat": GATReasoner,
    "pairwise": PairwiseReasoner,
    "gr2n": GR2NReasoner,
}
UNREAD = {  # of TRGAT's settings, and GAT's one
    "trgat": {"gat"},
    "gat": {"triangles", "box_gaps"},
    "pairwise": {"gat", "triangles", "layers", "heads"},
    "gr2n": {"gat", "triangles", "layers", "heads", "box_gaps"},
}


def has_edges(s: Any) -> bool:
    """GAT and GR2N read only the nodes' features."""
    return s.reasoning in ("trgat", "pairwise")


class TRGATOrRival(socrel.TRGAT):
    """TRGAT, with the reasoning that the setting `reasoning` names."""

    def __init__(self, s: Any, classes: Sequence[str], zoo: socrel.Zoo) -> None:
        super().__init__(s, classes, zoo)
        if not has_edges(s):
            del self.edge_encoder, self.gap_encoder

    def make_reasoner(self, s: Any, classes: int) -> nn.Module:
        if s.reasoning == "trgat":
            return super().make_reasoner(s, classes)
        return REASONERS[s.reasoning](s, classes)

    def to_edges(self, maps: list[Tensor], batch: Batch) -> Tensor:
        return super().to_edges(maps, batch) if has_edges(self.settings) else torch.empty(0)

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        return (super().reads(s) | {"reasoning", "gat"}) - UNREAD[s.reasoning]

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        own_layer = cls.make_layer is not socrel.TRGAT.make_layer
        if s.reasoning != "trgat" and own_layer and cls.make_reasoner is TRGATOrRival.make_reasoner:
            return [f"reasoning={s.reasoning} never calls make_layer. Override make_reasoner."]
        return super().problems(s)

    @classmethod
    def refit_layer(cls, s: Any) -> str | None:
        return "reasoner.gr2n.a" if s.reasoning == "gr2n" else super().refit_layer(s)
