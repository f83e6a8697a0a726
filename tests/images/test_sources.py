"""Where images may come from."""

import base64
import os
import time
from contextlib import closing
from urllib.parse import quote

import pytest

from jobs.input.images import downloads
from jobs.input.images.refusals import MAX_IMAGE_BYTES
from jobs.input.images.sources import ImageSources
from protocol.config import Config
from protocol.errors import RowError, UsageError
from splitbatch._launch.settings import load_config
from tests.images.server import ImageServer

DATA = bytes(range(256)) + b"\xff"


def read(source, **settings):
    with closing(ImageSources(Config(**settings))) as sources:
        return sources.read(source)


def refusal(source, **settings):
    with pytest.raises(RowError) as caught:
        read(source, **settings)
    return f"{caught.value.failure.code}: {caught.value}"


@pytest.mark.parametrize(
    "source",
    [
        "data:image/png;base64," + base64.b64encode(DATA).decode(),
        "DATA:image/jpg;BASE64," + base64.encodebytes(DATA).decode(),
        "data:;base64," + base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        "data:image/png;base64," + quote(base64.b64encode(DATA)),
        "data:image/png," + quote(DATA),
    ],
)
def test_data_urls_are_read_as_clients_write_them(source):
    assert read(source) == DATA


@pytest.mark.parametrize(
    "source", ["data:image/png;base64", "data:;base64,b'AAAA'", "data:;base64,é"]
)
def test_a_malformed_data_url_is_refused(source):
    assert refusal(source).startswith("invalid_image")


def test_by_default_neither_paths_nor_urls_are_read(server, root):
    (root / "a").write_bytes(DATA)
    assert "no --media-root" in refusal(str(root / "a"))
    assert "no --media-host" in refusal(f"{server.url}/a")
    assert not server.hits


def test_paths_inside_the_root_are_read(root, tmp_path):
    (root / "inner").mkdir()
    (root / "inner/a b").write_bytes(DATA)
    (root / "link").symlink_to("inner/a b")
    (tmp_path / "alias").symlink_to(root)
    absolute = root / "inner/a b"
    for source in ("inner/a b", "inner/../link", str(absolute), absolute.as_uri()):
        assert read(source, media_root=str(tmp_path / "alias")) == DATA


def test_no_path_leads_out_of_the_root(root, tmp_path):
    secret = tmp_path / "media-secret"
    secret.write_bytes(DATA)
    (root / "link").symlink_to(secret)
    (root / "up").symlink_to(tmp_path)
    sources = ["../media-secret", "../absent", str(secret), "link", "up/media-secret"]
    for source in (*sources, secret.as_uri(), f"{root.as_uri()}/%2e%2e/media-secret"):
        assert "is outside --media-root" in refusal(source, media_root=str(root))


def test_only_regular_files_within_the_limit_are_read(root):
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    with (root / "large").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    causes = {
        "pipe": "not a regular file",
        ".": "not a regular file",
        "large": "limit of 32 MiB",
        "absent": "No such file",
        "loop": "cannot be read",
        "a\0b": "not a valid path",
        "s3://bucket/a": "is not a data: URL",
    }
    for source, cause in causes.items():
        assert cause in refusal(source, media_root=str(root))


def test_urls_and_redirects_must_name_a_media_host(server):
    with closing(ImageServer()) as other:
        server.files["a"] = other.files["a"] = DATA
        away = f"{server.url}/to/{quote(other.url + '/a', safe='')}"
        only = {"media_host": (server.host,)}
        assert read(f"{server.url}/to/%2Fa", **only) == DATA
        assert f"is redirected to the host '{other.host}'" in refusal(away, **only)
        for url in (f"{other.url}/a", f"http://{server.host}@{other.host}/a"):
            assert refusal(url, **only).startswith("image_not_allowed")
        by_name = f"http://localhost:{server.server_port}/a"
        assert refusal(by_name, **only).startswith("image_not_allowed")
        assert not other.hits
        assert read(away, media_host=("127.0.0.1",)) == DATA


def test_a_redirect_cannot_lead_to_a_file(server, root):
    (root / "a").write_bytes(DATA)
    url = f"{server.url}/to/{quote((root / 'a').as_uri(), safe='')}"
    cause = refusal(url, media_host=(server.host,), media_root=str(root))
    assert cause.startswith("image_not_allowed")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent", "HTTP 404"),
        ("loop", "more than 5 times"),
        ("endless", "limit of 32 MiB"),
        ("huge", "limit of 32 MiB"),
        ("gzip", "encoding 'gzip'"),
        ("drip", "has not arrived within"),
        ("drip/body", "has not arrived within"),
    ],
)
def test_a_download_has_limits(server, monkeypatch, path, cause):
    if "drip" in path:
        monkeypatch.setattr(downloads, "FETCH_SECONDS", 0.2)
    began = time.monotonic()
    said = refusal(f"http://me:secret@{server.host}/{path}?key=secret", media_host=(server.host,))
    assert cause in said and "secret" not in said
    assert time.monotonic() - began < 10


def test_a_server_that_is_busy_gets_a_second_try(server, monkeypatch):
    monkeypatch.setattr(downloads, "_PAUSE_SECONDS", 0)
    server.files["a"] = DATA
    assert read(f"{server.url}/busy/a", media_host=(server.host,)) == DATA


@pytest.mark.parametrize("host", ["https://a.test", "a.test/b", "*.a.test", "a.test:70000", ""])
def test_a_media_host_is_a_host(host):
    with pytest.raises(UsageError, match="HOST or HOST:PORT"):
        load_config(None, {}, {"media_host": [host]})


def test_a_host_on_loopback_is_not_asked_through_the_proxy(server, monkeypatch):
    server.files = {"a": DATA}
    with closing(ImageServer()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        for host in (server.host, "127.0.0.1"):
            assert read(f"{server.url}/a", media_host=(host,)) == DATA
        assert not proxy.hits


@pytest.mark.parametrize(
    ("name", "value"),
    [("no_proxy", "[::1]"), ("all_proxy", "socks://127.0.0.1"), ("SSL_CERT_FILE", "absent.pem")],
)
def test_a_variable_that_the_client_cannot_use_is_named(server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name.upper()):
        read(f"{server.url}/a", media_host=(server.host,))
