"""ConSoR's equations against their loop versions; CLIP against open_clip; the prompts."""

from itertools import combinations

import loops
import open_clip
import pytest
import torch
from helpers import assert_same, random_batch, tiny_config, tiny_model
from matplotlib.cbook import get_sample_data
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

import socrel
from data_prep import PIPA_DOMAINS
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.toy import CLASSES
from socrel_kit.pretrained.corpora import load_corpora
from socrel_kit.util.errors import UserError

PIPA = [name for names in PIPA_DOMAINS.values() for name in names]


def learning(module):
    return [p for p in module.parameters() if p.requires_grad]


def double_model(**settings):
    model = tiny_model("consor", **settings).double()
    for name, p in model.named_parameters():
        if p.requires_grad and p.ndim < 2:  # gates at exactly a half would hide a swapped μ
            p.data += (0.05 if "alpha" in name else 0.2) * torch.randn_like(p)
    return model


def double_batch(*sizes):
    batch = random_batch(*sizes)
    return socrel.Batch(batch.images, [boxes.double() for boxes in batch.boxes])


def hidden_states(transformer, run):
    """What open_clip's own forward pass holds at the paper's layers, and what it returns."""
    states, blocks = [], transformer.resblocks
    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: states.append(args[0][0]))]
    hooks += [b.register_forward_hook(lambda _, args, y: states.append(y[0])) for b in blocks]
    result = run()[0]
    for hook in hooks:
        hook.remove()
    return {layer: states[layer * len(blocks) // 12] for layer in (0, 3, 6, 9, 12)}, result


def literal_image(model, image):
    clip, msat, pixels = model.encoders.model, model.msat, model.encoders.preprocess(image)
    states, image_embedding = hidden_states(
        clip.visual.transformer, lambda: clip.encode_image(pixels)
    )
    squares = [pixels[0, :, y : y + 8, x : x + 8] for y in range(0, 32, 8) for x in range(0, 32, 8)]
    state = [msat.patch(x).flatten() + position for x, position in zip(squares, msat.position)]
    patches = {layer: tokens[1:] for layer, tokens in states.items()}
    fused = {0: 0, 1: 3, 2: 6, 3: 9, 4: 12}
    return loops.side_branch(
        msat.image, msat.side, state, patches, fused, 0.1, False
    ), image_embedding


def literal_prompt(model, text):
    clip, msat, ids = model.encoders.model, model.msat, open_clip.tokenize([text])
    states, _ = hidden_states(clip.transformer, lambda: clip.encode_text(ids))
    states = {layer: tokens[: ids.argmax() + 1] for layer, tokens in states.items()}
    state = [msat.word(loops.standardise(token)) for token in states[0]]
    fused = {1: 3, 2: 6, 3: 9, 4: 12}
    return loops.side_branch(msat.text, msat.side, state, states, fused, 0.1, True)[-1]


def test_eq1_2_5_image_branch():
    model, batch = double_model(), double_batch(2, 3)
    pixels, layers, _ = model.encode_images(batch.images)
    literal = torch.stack([torch.stack(literal_image(model, x)[0]) for x in batch.images])
    assert_same(model.msat.adapt_image(pixels, layers), literal, learning(model.msat))


@pytest.mark.parametrize("class_last", [False, True])
def test_eq3_4_6_text_branch(class_last):
    model = double_model(class_last=class_last, word_lists=["emotion"])
    model.prompts.class_sentences = ["It is love.", "It is just work, nothing more."]
    ours, words = model.encode_prompts(torch.randn(2, 16).double())
    literal = [literal_prompt(model, " ".join(p)) for w in words for p in model.prompts.build(w)]
    assert_same(ours.flatten(0, 1), torch.stack(literal), learning(model.msat))


def test_eq7_to_12_reasoning():
    cir, batch = double_model().cir, double_batch(3, 1, 2)
    patches, image_embedding = (
        torch.randn(*s).double().requires_grad_() for s in ((3, 16, 16), (3, 16))
    )
    ours, attention = cir(patches, image_embedding, batch, explain=True)
    pairs, looks = zip(
        *(loops.cir(cir, *photo) for photo in zip(patches, image_embedding, batch.boxes))
    )
    inputs = [patches, image_embedding, *cir.parameters()]
    assert_same(ours, torch.stack([u for photo in pairs for u in photo.values()]), inputs)
    looked = [(w[a, b] + w[b, a]) / 2 for w in looks for a, b in w if a < b]
    assert_same(attention["context"], torch.stack(looked), inputs)
    assert cir(patches, image_embedding, batch)[1] == {}


@pytest.mark.parametrize("clip_scale", [True, False])
def test_eq13_14_the_whole_model(clip_scale):
    model, batch = double_model(clip_scale=clip_scale, word_lists=[]), double_batch(3)
    model.prompts.class_sentences = ["Friends.", "A couple.", "None at all."]
    out, labels = model(batch), torch.tensor([2, -1, 0])
    pairs, _ = loops.cir(model.cir, *literal_image(model, batch.images[0]), batch.boxes[0])
    prompts = [literal_prompt(model, text) for text in model.prompts.class_sentences]
    z = {key: torch.stack([loops.cosine(t, u) for t in prompts]) for key, u in pairs.items()}
    scale = model.encoders.model.logit_scale.exp() if clip_scale else 1
    logits = [scale * (z[a, b] + z[b, a]) / 2 for a, b in combinations(range(3), 2)]
    assert_same(out.logits, torch.stack(logits), learning(model))
    losses = [-loops.softmax(dict(enumerate(logits[n])))[int(labels[n])].log() for n in (0, 2)]
    assert_same(model.loss(out, labels), sum(losses) / 2, learning(model))


def test_a_step_leaves_clip_alone_and_reaches_every_other_parameter():
    model = tiny_model("consor").train()
    before = {name: x.clone() for name, x in model.encoders.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    model.loss(model(random_batch(3, 2)), torch.tensor([0, 1, 2, 3])).backward()
    optimizer.step()
    torch.testing.assert_close(model.encoders.state_dict(), before, rtol=0, atol=0)
    for name, p in model.named_parameters():
        assert p.requires_grad != name.startswith("encoders."), name
        assert not p.requires_grad or p.grad.abs().sum() > 0, name


@pytest.mark.parametrize(("side", "shared"), [("shared", True), ("separate", False)])
def test_which_side_parameters_each_branch_uses(side, shared):
    model, used = tiny_model("consor", side=side), []
    pixels, layers, image_embeddings = model.encode_images(random_batch(2).images)
    for y in model.msat.adapt_image(pixels, layers), model.encode_prompts(image_embeddings)[0]:
        model.zero_grad()
        y.square().sum().backward()
        used.append({n for n, p in model.named_parameters() if p.grad is not None and "side." in n})
    assert len(used[0]) == len(used[1]) > 0
    assert used[0] == used[1] if shared else used[0].isdisjoint(used[1])


@pytest.fixture(scope="module")
def clip():
    return socrel.CLIP(configure("consor", "pisc", device="cpu"))


@pytest.fixture(scope="module")
def portrait():
    return Image.open(get_sample_data("grace_hopper.jpg"))


def test_real_features_equal_open_clips(clip, portrait):
    theirs, _, preprocess = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
    theirs, square = theirs.eval().requires_grad_(False), portrait.crop((0, 0, 500, 500))
    pixels = clip.preprocess(pil_to_tensor(square))
    assert (pixels - preprocess(square)).abs().mean() < 0.01
    states, image_embedding = hidden_states(
        theirs.visual.transformer, lambda: theirs.encode_image(pixels)
    )
    layers, ours = clip.encode_image(pixels)
    torch.testing.assert_close(ours[0], image_embedding, rtol=0, atol=1e-4)
    torch.testing.assert_close(
        layers[0], torch.stack(list(states.values()))[:, 1:], rtol=0, atol=1e-3
    )
    texts = ["There are bow ties in the photo.", "There are in the photo.", "Élan, vital!"]
    expected = theirs.encode_text(open_clip.tokenize(texts))
    torch.testing.assert_close(clip.embed_sentences(texts), expected, rtol=0, atol=1e-4)
    tokens, paths = clip.tokenize([[text] for text in texts])
    ids = open_clip.tokenize(texts[1])
    states, _ = hidden_states(theirs.transformer, lambda: theirs.encode_text(ids))
    expected = torch.stack(list(states.values()))[:, :8]
    torch.testing.assert_close(
        clip.encode_text(tokens, paths)[0][:, paths[1, :8]], expected, rtol=1e-4, atol=1e-3
    )


def test_real_clip_picks_fitting_words(clip, portrait):
    lists = load_corpora() | {"scene": load_corpora()["scene"][:20], "attribute": ["a"] * 5}
    lists["object"] = [*lists["object"][:20], "military uniform"]
    prompts = socrel.SocialPrompts(socrel.Settings(), clip, CLASSES, lists)
    words = prompts.select_words(clip.encode_image(clip.preprocess(pil_to_tensor(portrait)))[1][0])
    assert [len(some) for some in words.values()] == [5, 5, 5, 1]
    assert words["object"][0] == "military uniform"


@pytest.mark.parametrize("class_last", [False, True])
def test_every_prompt_fits_and_keeps_its_class_and_four_sentences(class_last):
    clip, lists = tiny_model("consor").encoders, load_corpora()
    prompts = socrel.SocialPrompts(socrel.Settings(class_last=class_last), clip, PIPA, lists)
    longest = {k: sorted(v, key=lambda w: -len(clip.tokenizer.encode(w))) for k, v in lists.items()}
    for start in (0, 3, 10, 19):
        words = {k: v[start : start + socrel.TEMPLATES[k][0]] for k, v in longest.items()}
        kept = socrel.truncate_words(words, prompts.fits)
        assert kept != words and all(some == words[k][: len(some)] for k, some in kept.items())
        tokens, paths = clip.tokenize(prompts.build(kept))
        for name, sentences, path in zip(PIPA, prompts.build(kept), paths):
            text = " ".join(sentences)
            assert f"pair is {name}." in sentences[class_last]
            assert all(s in text for s in ("taken in", "attribute of", "There are", "emotion in"))
            whole = open_clip.tokenize(text, context_length=200)[0]
            assert tokens[path.unique_consecutive()].tolist() == whole[whole > 0].tolist()
        assert paths.shape[1] <= 77
        assert (len(tokens) < 200) == class_last


def test_word_lists_match_their_sources(real):
    def letters(name):  # the order of the words and their punctuation may differ
        return sorted(c for c in name if c.isalpha())

    lists, folder = load_corpora(full=True), real / "vocab"
    assert [len(words) for words in lists.values()] == [365, 102, 1000, 24]
    assert lists["attribute"] == (folder / "labels_sunattribute.txt").read_text().splitlines()
    assert lists["emotion"] == (folder / "plutchik_24.txt").read_text().split()
    places = (folder / "categories_places365.txt").read_text().split()[::2]
    respelled = [w for w, place in zip(lists["scene"], places) if letters(w) != letters(place[3:])]
    assert respelled == ["archaeological excavation", "kindergarten classroom", "asian temple"]


@pytest.mark.parametrize("preset", ["paper", "laptop"])
def test_new_runs_have_no_word_that_could_insult(preset, whole_corpora):
    def words(**settings):
        corpora = tiny_model("consor", preset=preset, **settings).prompts.corpora
        return {word for some in corpora.values() for word in some}

    unwanted = {*open_clip.IMAGENET_CLASSNAMES[:398], "slum", "dirty", "disgust", "prison", "bra"}
    assert not words() & unwanted and len(words()) > 900 and "stethoscope" in words()
    assert words(full_corpora=True) > unwanted


@pytest.mark.parametrize("name", ["ViT-B/32", "ViT-L-14"])
def test_other_backbones_work_by_name(name):
    model = tiny_model("consor", clip=name, word_lists=["emotion"], class_last=True)
    with torch.no_grad():
        logits = model(random_batch(3)).logits
    assert logits.shape == (3, 5) and logits.isfinite().all()


@pytest.mark.parametrize("name", ["RN50", "ViT-B-16-SigLIP", "coca_ViT-B-32", "hf-hub:a/b", "x"])
def test_an_unsupported_backbone_is_refused(name):
    with pytest.raises(UserError, match="not supported.*ViT-B-32"):
        tiny_model("consor", clip=name)


def test_a_class_name_that_cannot_fit_is_refused():
    with pytest.raises(UserError, match="very very.*too long"):
        models.build(tiny_config("consor"), ["a", "very " * 30], torch.device("cpu"))
