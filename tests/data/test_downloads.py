"""The annotations, PISC and the example photos, from a server on loopback."""

import hashlib
import io
import json
import random
import shutil
import tarfile
import threading
import time
import zipfile
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import refused

import data_prep
import train
from socrel_kit.data import downloads
from socrel_kit.data.downloads import EXAMPLES, fetch_example
from socrel_kit.data.toy import toy_scene
from socrel_kit.util import http
from socrel_kit.util.errors import UserError


@pytest.fixture
def server(monkeypatch):
    """Serves .files by name, and their list as Zenodo gives it. .broken ones are cut short, and
    each request takes the next of .faults: "throttle", "stall", "cut" or "no ranges"."""
    state = SimpleNamespace(files={}, broken=set(), asked=[], faults=[], requests=[], sent=0)
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(backoff_factor=0.001))
    monkeypatch.setattr(http, "TIMEOUT", 2)
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = state.faults.pop(0) if state.faults else None
            state.requests.append((time.monotonic(), self.headers))
            name = self.path[1:]
            state.asked.append(name)
            listed = [
                {
                    "key": key,
                    "size": len(content),
                    "checksum": f"md5:{hashlib.md5(content).hexdigest()}",
                    "links": {"self": f"{state.address}/{key}"},
                }
                for key, content in state.files.items()
            ]
            body = state.files.get(name, json.dumps({"files": listed}).encode())
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * (fault != "no ranges")
            if fault == "throttle" or start >= len(body):
                self.send_response(429 if fault else 416)
                self.send_header("Retry-After", "1")
                return self.end_headers()
            body = body[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            body = body[:9] if name in state.broken else body
            body = body[: len(body) // 2] if fault in ("stall", "cut") else body
            state.sent += len(body)
            self.wfile.write(body)
            if fault == "stall":
                finished.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        state.address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setattr(downloads, "RECORD", f"{state.address}/record")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield state
        finished.set()
        running.shutdown()


def pisc_files(*more_members):
    """Three photos in four parts, the labels, and the splits in a zip."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for n in range(3):
            toy_scene(str(n)).open()[0].save(photo := io.BytesIO(), "JPEG")
            member = tarfile.TarInfo(f"image/{n:05d}.jpg")
            member.size = photo.tell()
            tar.addfile(member, io.BytesIO(photo.getvalue()))
        for member in more_members:
            tar.addfile(member, io.BytesIO())
    step = len(whole := packed.getvalue()) // 4 + 1
    files = {f"images-{n:02d}": whole[n * step : (n + 1) * step] for n in range(4)}
    boxes = [[0, 0, 50, 150], [90, 0, 150, 150]]
    info = [{"id": n, "imgW": 384, "imgH": 160, "bbox": boxes} for n in range(3)]
    files["annotation_image_info.json"] = json.dumps(info).encode()
    with zipfile.ZipFile(splits := io.BytesIO(), "w") as archive:
        for kind in "relationship", "domain":
            files[f"{kind}.json"] = json.dumps({n: {"1 2": 1} for n in range(3)}).encode()
            for n, split in enumerate(["train", "val", "test"]):
                archive.writestr(f"{kind}_split/{split}idx.json", f"[{n}]")
    return files | {"splits.zip": splits.getvalue()}


def command(root):
    return ["download", "--data", "pisc", "--root", str(root)]


def test_an_interrupted_download_keeps_what_it_finished(server, tmp_path, capsys):
    server.files, server.broken = pisc_files(), {"images-02"}
    message = refused(capsys, data_prep.main, *command(tmp_path))
    assert "could not fetch" in message and "cat images-00" in message
    finished = {path.name for path in tmp_path.iterdir()}
    assert "relationship.json" in finished and "images-02" not in finished
    server.broken, server.asked = set(), []
    data_prep.main(command(tmp_path))
    assert set(server.asked) == {"record", *server.files} - finished
    assert len(data_prep.require_valid(data_prep.read("pisc", tmp_path), "pisc").scenes) == 3

    server.asked = []
    for part in tmp_path.glob("images-*"):
        part.unlink()
    data_prep.main(command(tmp_path))
    assert server.asked == []


def test_files_fetched_by_hand_are_only_unpacked(server, tmp_path, capsys):
    server.files = pisc_files()
    for name, content in server.files.items():
        (tmp_path / name).write_bytes(content[:-20] if name == "images-01" else content)
    assert "do not unpack" in refused(capsys, data_prep.main, *command(tmp_path))
    (tmp_path / "images-01").write_bytes(server.files["images-01"])
    data_prep.main(command(tmp_path))
    assert server.asked == [] and data_prep.has_all_of_pisc(tmp_path)
    data_prep.require_valid(
        data_prep.read("pisc", tmp_path), "pisc"
    )  # and no photo was left damaged


def test_the_disk_is_checked_first(server, tmp_path, capsys, monkeypatch):
    server.files = pisc_files()
    free = 1.5 * sum(map(len, server.files.values()))  # enough to fetch, but not to unpack
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(free))
    assert "GB free" in refused(capsys, data_prep.main, *command(tmp_path))
    assert server.asked == ["record"]


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{}/out", "C:/out"])
@pytest.mark.parametrize("where", ["tar", "zip", "record"])
def test_nothing_is_written_outside_the_folder(name, where, server, tmp_path, capsys):
    name = name.format(tmp_path)
    server.files = pisc_files(*[tarfile.TarInfo(name)] * (where == "tar"))
    if where == "record":
        server.files[name] = b"x"
    if where == "zip":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(name, "x")
        server.files["more.zip"] = packed.getvalue()
    assert "outside" in refused(capsys, data_prep.main, *command(tmp_path / "pisc"))
    assert [path.name for path in tmp_path.iterdir()] == ["pisc"]


def test_a_link_in_an_archive_is_not_made(server, tmp_path):
    link = tarfile.TarInfo("away")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    server.files = pisc_files(link, tarfile.TarInfo("away/out"))
    data_prep.main(command(tmp_path / "pisc"))
    assert [path.name for path in tmp_path.iterdir()] == ["pisc"]


def test_an_example_is_fetched_once_and_by_its_checksum(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SOCREL_EXAMPLES", str(tmp_path))
    wanted = {"url": f"{server.address}/a.jpg", "sha256": hashlib.sha256(b"right").hexdigest()}
    monkeypatch.setitem(EXAMPLES, "a.jpg", wanted)
    server.files = {"a.jpg": b"wrong"}
    with pytest.raises(UserError, match="could not fetch"):
        fetch_example("a.jpg")
    assert not list(tmp_path.iterdir())
    server.files = {"a.jpg": b"right"}
    assert fetch_example("a.jpg").read_bytes() == fetch_example("a.jpg").read_bytes() == b"right"
    assert len(server.asked) == 2


def test_the_examples_checksums(real):
    photos = sorted((real / "examples").glob("*.jpg"))
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in photos}
    assert found == {name: x["sha256"] for name, x in EXAMPLES.items()}


LARGE = random.Random(0).randbytes(2**22)


def fetch_large(server, folder):
    server.files = {"large": LARGE}
    checksum = f"sha256:{hashlib.sha256(LARGE).hexdigest()}"
    return http.fetch(f"{server.address}/large", checksum, folder / "large")


def test_a_throttled_download_names_the_project_and_waits_as_asked(server, tmp_path):
    server.faults = ["throttle"]
    assert fetch_large(server, tmp_path).read_bytes() == LARGE
    (refused_at, _), (served_at, headers) = server.requests
    assert served_at - refused_at >= 1 and headers["User-Agent"].startswith("socrel")


@pytest.mark.parametrize("faults", [["stall"], ["cut"], ["cut", "throttle", "stall", "cut"]])
def test_a_download_resumes_where_it_broke_off(faults, server, tmp_path):
    server.faults = list(faults)
    assert fetch_large(server, tmp_path).read_bytes() == LARGE
    assert server.sent == len(LARGE) and [x.name for x in tmp_path.iterdir()] == ["large"]


def test_a_download_goes_on_for_as_long_as_it_advances(server, tmp_path, monkeypatch):
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(total=1))
    server.faults = ["cut"] * 5
    assert fetch_large(server, tmp_path).read_bytes() == LARGE


@pytest.mark.parametrize(
    ("fetched", "faults", "sent"), [(1000, [], len(LARGE) - 1000), (len(LARGE), [], 0)]
    + [(1000, ["no ranges"], len(LARGE))]
)  # fmt: skip
def test_the_next_command_resumes_a_part(fetched, faults, sent, server, tmp_path):
    http.partial_path(tmp_path / "large").write_bytes(LARGE[:fetched])
    server.faults = faults
    assert fetch_large(server, tmp_path).read_bytes() == LARGE and server.sent == sent


def test_a_damaged_part_is_not_resumed_twice(server, tmp_path):
    http.partial_path(tmp_path / "large").write_bytes(b"something else")
    with pytest.raises(UserError, match="checksum"):
        fetch_large(server, tmp_path)
    assert fetch_large(server, tmp_path).read_bytes() == LARGE


@pytest.fixture
def annotations(server, real, monkeypatch):
    """The real files behind their pinned checksums, at the loopback address."""
    for dataset, sources in downloads.ANNOTATIONS.items():
        for source in sources:
            monkeypatch.setitem(source, "url", server.address)
            paths = [real / dataset / name for name in source["files"]]
            server.files |= {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize(("dataset", "pairs"), [("pisc", "55400"), ("pipa", "13729")])
def test_the_annotations_alone(dataset, pairs, annotations, server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advice = refused(capsys, train.main, "--model", "trgat", "--data", dataset)
    download = f"download --data {dataset} --annotations-only"
    assert download in advice and "--model trgat-boxes" in advice
    data_prep.main(download.split())
    assert pairs in capsys.readouterr().out
    assert "no photo" in refused(capsys, train.main, "--model", "trgat", "--data", dataset)
    server.asked = []
    data_prep.main(download.split())
    assert server.asked == []


def test_pipa_says_where_its_photos_are_and_keeps_a_users_file(annotations, real, tmp_path, capsys):
    edited = (real / "pipa/all_data.txt").read_bytes() + b"\n"
    (tmp_path / "all_data.txt").write_bytes(edited)
    data_prep.main(["download", "--data", "pipa", "--root", str(tmp_path)])
    said = capsys.readouterr()
    assert "verlab" in said.out and f"{tmp_path}/images/" in said.out and "is kept" in said.err
    assert (tmp_path / "all_data.txt").read_bytes() == edited
