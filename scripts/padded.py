"""The benchmark's baselines: both papers as a competent reader would first write them.

Batched and vectorised, on our modules' weights, but padded to the batch's largest photo and group,
with every concatenation that the equations show, and with CLIP run again at each step.
"""

import open_clip
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import roi_align

import socrel


def grid(nodes):
    """(B, N, D) -> the sender and the receiver of every edge, each (B, N, N, D)."""
    return torch.broadcast_tensors(nodes[:, :, None], nodes[:, None])


def scale_heads(weights, x):
    return (weights[..., None] * x.unflatten(-1, (weights.shape[-1], -1))).flatten(-2)


def pair_logits(logits, graph):
    return ((logits + logits.transpose(1, 2)) / 2)[graph.is_edge.triu()]


def graph_layers(reasoner, nodes, edges, graph):
    """nodes (B, N, D), edges (B, N, N, D) -> the pairs' logits, and the nodes."""
    for layer in reasoner.layers:
        f, g, (sender, receiver) = layer.step, layer.triangle, grid(nodes)
        scores = F.leaky_relu(f.f_A(torch.cat([edges, receiver], -1)))
        alpha = socrel.masked_softmax(scores, graph.is_edge[..., None], 1)
        nodes = F.leaky_relu(f.f_N(torch.cat([scale_heads(alpha, edges).sum(1), nodes], -1)))
        ends = scale_heads(alpha.transpose(1, 2), sender) + scale_heads(alpha, receiver)
        edges = F.leaky_relu(f.f_E(torch.cat([ends, edges], -1)))
        legs = edges[:, :, None], edges.transpose(1, 2)[:, None], edges[:, :, :, None]
        loops = torch.cat(torch.broadcast_tensors(*legs), -1)  # (B, j, i, k, 3D)
        is_triangle = graph.dense_edges(graph.is_triangle)[..., None]
        beta = socrel.masked_softmax(F.leaky_relu(g.f_TRA(loops)), is_triangle, 3)
        detours = scale_heads(beta.tile(2), loops[..., : 2 * edges.shape[-1]]).sum(3)
        edges = F.leaky_relu(g.f_TR(torch.cat([detours, edges], -1)))
    return pair_logits(reasoner.classifier(edges), graph), nodes


def feature_maps(model, images):
    """One pass over the batch, padded to its largest photo, with every activation kept."""
    height, width = (max(x.shape[axis] for x in images) for axis in (1, 2))
    padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
    levels = socrel.CNN.forward(model.backbone.cnn, torch.stack(padded))
    return model.backbone.fpn({str(n): level for n, level in enumerate(levels)})["0"].float()


def trgat(model, batch):
    maps, boxes = feature_maps(model, batch.images), pad_sequence(batch.boxes, batch_first=True)
    a, b = grid(boxes)
    unions = torch.cat([torch.minimum(a, b)[..., :2], torch.maximum(a, b)[..., 2:]], -1)

    def pool(regions):
        cells = [
            torch.tensor(x.shape[:0:-1] * 2).to(maps) / model.settings.stride for x in batch.images
        ]
        rois = [some.view(-1, 4) * size for some, size in zip(regions, cells)]
        return roi_align(maps, rois, model.settings.roi_size, aligned=True)

    nodes = model.node_encoder(model.region(pool(boxes))[0], boxes.view(-1, 4))
    edges = model.edge_encoder(pool(unions), unions.view(-1, 4))
    nodes, edges = nodes.unflatten(0, boxes.shape[:2]), edges.unflatten(0, unions.shape[:3])
    logits, nodes = graph_layers(model.reasoner, nodes, edges, batch.graph)
    return socrel.Output(logits, model.mapper(nodes[batch.graph.is_person]))


def consor(model, batch):
    clip, msat, cir, graph = model.encoders, model.msat, model.cir, batch.graph
    with torch.no_grad():
        pixels = torch.cat([clip.preprocess(image) for image in batch.images])
        layers, image_embeddings = clip.encode_image(pixels)
        words = [
            socrel.truncate_words(model.prompts.select_words(v), model.prompts.fits)
            for v in image_embeddings.cpu()
        ]
        texts = [" ".join(prompt) for some in words for prompt in model.prompts.build(some)]
        ids, text = open_clip.tokenize(texts).to(pixels.device), clip.model  # (B * C, 77)
        x = text.token_embedding(ids) + text.positional_embedding
        hidden_states = socrel.collect_hidden_states(
            x, text.transformer.resblocks, attn_mask=text.attn_mask
        )
    x = msat.word(F.layer_norm(hidden_states[:, 0], hidden_states.shape[-1:]))
    x = msat.text(x, hidden_states, msat.side, text.attn_mask[None] == 0)
    prompts = msat.text.out(x[range(len(ids)), ids.argmax(1)]).unflatten(0, (len(pixels), -1))

    patches = msat.adapt_image(pixels, layers)
    people = pad_sequence(socrel.pool_boxes(patches, batch.boxes), batch_first=True)
    people = cir.interpersonal[0](people, graph.is_person[:, None])
    pairs, decoder = cir.join(torch.cat(grid(people), -1)).flatten(1, 2), cir.contextual[0]
    pairs = pairs + decoder.attention(decoder.norm(pairs), patches, patches, need_weights=False)[0]
    pairs = cir.fusion(pairs + decoder.mlp(pairs), image_embeddings[:, None])
    logits = model.logit_scale() * F.normalize(pairs, dim=-1) @ F.normalize(prompts, dim=-1).mT
    return socrel.Output(pair_logits(logits.unflatten(1, graph.is_edge.shape[1:]), graph))
