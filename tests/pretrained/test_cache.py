"""The disk cache: never stale, never in the way, and within its budget."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    flags,
    random_batch,
    read_csv,
    script,
    tiny_config,
    tiny_model,
    toy_table,
    write_csv,
)

import socrel
import train
from socrel_kit import models, probe
from socrel_kit.data.toy import CLASSES
from socrel_kit.evaluation import compare
from socrel_kit.pretrained.cache import DiskCache, dequantise, quantise
from socrel_kit.probe import Socrel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SOCREL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("name", ["consor", "trgat", "socrel"])
def test_cold_warm_full_and_no_cache_agree(name):
    batch = random_batch(3, 2)
    full, cold = (copy_of(tiny_model, name, DiskCache(size))(batch).logits for size in (0, 1))
    model = copy_of(tiny_model, name, DiskCache(1))
    for layer in model.modules():  # warm, no frozen layer may run
        frozen = [not p.requires_grad for p in layer.parameters()]
        if frozen and all(frozen):
            layer.register_forward_hook(lambda *_: pytest.fail("computed again"))
    assert torch.equal(cold, model(batch).logits) and torch.equal(cold, full)
    torch.testing.assert_close(cold, copy_of(tiny_model, name)(batch).logits, rtol=0, atol=0.02)


@pytest.mark.parametrize("change", ["pixel", "weights", "preprocessing", "prompt"])
def test_it_is_never_stale(change, folder):
    def logits(cache, changed):
        batch = random_batch(2)
        config = tiny_config("consor", seed=int(changed == "weights"))
        classes = ["rivals", *CLASSES[1:]] if changed == "prompt" else CLASSES
        model = models.build(config, classes, torch.device("cpu"), cache).eval()
        batch.images[0][:, 9, 9] += 100 * (changed == "pixel")
        model.encoders.normalise.mean += 20 * (changed == "preprocessing")
        return model(batch).logits

    def seeded(*args):
        torch.manual_seed(0)
        return logits(*args)

    expected, before = seeded(DiskCache(0), change), seeded(DiskCache(1), None)
    entries = len(os.listdir(folder))
    assert torch.equal(seeded(DiskCache(1), change), expected) and not torch.equal(before, expected)
    assert len(os.listdir(folder)) > entries


def test_it_survives_cut_files_and_deletion(folder):
    model, batch = tiny_model("consor", DiskCache(1)), random_batch(3)
    expected = model(batch).logits
    for n, file in enumerate(sorted(folder.iterdir())):
        file.write_bytes(file.read_bytes()[: [0, 5, -1][n % 3]])
    assert torch.equal(tiny_model("consor", DiskCache(1))(batch).logits, expected)
    shutil.rmtree(folder)
    assert torch.equal(model(batch).logits, expected)


def test_two_runs_at_once_agree_and_share_the_budget(folder):
    def run(first):
        cache = DiskCache(2e-4)  # 200 kB: about half of what is asked for
        keys = [(first + n) % 200 for n in range(200)]
        for n in keys:
            if cache.load(str(n)) is None:
                cache.store(str(n), (torch.full([1000], n).half(),))
        return {n: found[0] for n in keys if (found := cache.load(str(n)))}

    with ThreadPoolExecutor(2) as pool:
        for values in pool.map(run, [0, 40]):
            assert all((x == n).all() for n, x in values.items())
    # Each claims an eighth of the room at a time, which it may use after the other has filled it.
    assert 190_000 < DiskCache(1).size() < 200_000 * 9 / 8 + 2 * 2100
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("name", ["consor-visual", "trgat", "socrel", "clip-zeroshot"])
def test_the_stated_size_is_near_the_real_one(name, tmp_path, capsys):
    config = tiny_config(name, toy_photos=40, **{"epochs": 4} if name == "trgat" else {})
    train.fit(config, tmp_path / "run", verbose=True)
    stated = re.search(r"for the run, and ([\d.]+) MB", " ".join(capsys.readouterr().out.split()))
    assert float(stated[1]) == pytest.approx(DiskCache(1).size() / 1e6, rel=0.33, abs=0.15)


def test_eight_bits_halve_the_cache_and_keep_small_values_beside_a_huge_one():
    layers, image_embedding = torch.randn(5, 49, 768), torch.randn(512)
    layers[:, :, 7] = 60
    packed = {bits: quantise((layers, image_embedding), bits) for bits in (8, 16)}
    assert sum(x.nbytes for x in packed[8]) < 0.51 * sum(x.nbytes for x in packed[16])
    rounded, small = dequantise(packed[8], layers)
    assert (rounded - layers).std() < 0.04 and torch.equal(small, image_embedding.half().float())


def halved(function):
    return lambda *args, **options: function(*args, **options) / 2


def people_swapped(method):
    return lambda *args: [(people.flip(0), *rest) for people, *rest in method(*args)]


EDITS = {  # as they would be made in a notebook cell
    "a method": ("socrel", Socrel, "encode_people", people_swapped),
    "a helper": ("socrel", probe, "area_weights", halved),
    "another module's": ("socrel", socrel, "standardise", lambda _: torch.tanh),
    "inside CLIP": ("consor", socrel, "collect_hidden_states", halved),
    "the text": ("consor", socrel, "tree_mask", lambda _: lambda _, n: torch.eye(n).bool()),
    "the CNN": ("trgat", socrel.Normalise, "forward", halved),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_code_never_brings_old_features_back(edit, monkeypatch):
    name, owner, attribute, change = EDITS[edit]
    batch = random_batch(3, 2)
    cached, uncached = (copy_of(tiny_model, name, DiskCache(size, size > 0)) for size in (1, 0))
    before = cached(batch).logits
    monkeypatch.setattr(owner, attribute, change(getattr(owner, attribute)))
    for model in cached, uncached:
        vars(getattr(model, "prompts", model)).pop("embeddings", None)
    assert torch.equal(cached(batch).logits, uncached(batch).logits)
    assert not torch.equal(cached(batch).logits, before)


def copy_of(make, *args, **options):
    torch.manual_seed(0)
    return make(*args, **options)


def test_only_a_setting_that_the_frozen_code_reads_is_part_of_the_key(folder):
    batch, entries = random_batch(2), []
    for settings in {}, {"ridge": 5}, {"pooling": "align"}:
        tiny_model("socrel", DiskCache(1), **settings)(batch)
        entries.append(len(os.listdir(folder)))
    assert entries[0] == entries[1] < entries[2]


def test_another_process_finds_the_same_entries(folder, tmp_path):
    args = ["--data", toy_table(tmp_path / "data"), *flags()]
    for seed in "12":
        before = set(folder.glob("*"))
        done = script("train.py", *args, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed})
        assert done.returncode == 0, done.stderr
    assert before and set(folder.glob("*")) == before
    assert (
        len(*compare.read_tables(compare.finished_runs(tmp_path / "runs"))) == 1
    )  # and takes the code for the same


def test_with_no_budget_nothing_is_written(folder, tmp_path):
    table = toy_table(tmp_path / "data")
    unsplit = write_csv(table.with_name("b.csv"), [row[:-1] for row in read_csv(table)])
    train.fit(tiny_config("consor", data=str(table)), tmp_path / "run")
    shutil.rmtree(folder)
    train.main(["--eval", str(tmp_path / "run"), "--data", str(unsplit), "--set", "cache_gb=0"])
    train.fit(tiny_config("consor", data=str(unsplit), cache_gb=0), tmp_path / "other")
    assert not folder.exists()


@pytest.mark.parametrize("name", ["clip-finetune", "consor"])
def test_it_is_not_used_while_clip_trains(name, folder):
    model = tiny_model(name, DiskCache(1), finetune=True)
    model(random_batch(2)).logits.square().sum().backward()
    assert model.encoders.model.visual.conv1.weight.grad.abs().sum() > 0
    assert not folder.exists()
