"""PISC and the example photos, from a server on loopback."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import refused

import data_prep
from socrel_kit.data import downloads
from socrel_kit.data.downloads import EXAMPLES, fetch_example
from socrel_kit.data.toy import toy_scene
from socrel_kit.util.errors import UserError


@pytest.fixture
def server(monkeypatch):
    """Serves .files by name, and their list as Zenodo gives it. .broken ones are cut short."""
    state = SimpleNamespace(files={}, broken=set(), asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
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
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:9] if name in state.broken else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        state.address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setattr(downloads, "RECORD", f"{state.address}/record")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield state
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
