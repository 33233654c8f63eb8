"""One contract for every store."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import pytest

from orchestrator import ConfigError, InvalidRequest, StorageError
from orchestrator.storage.location import normalise_url, open_store
from orchestrator.storage.store import ObjectMissing


@pytest.fixture(params=["directory", "s3"])
def base_url(request, tmp_path):
    if request.param == "s3":
        return f"s3://{request.getfixturevalue('bucket').name}"
    return str(tmp_path / "a folder")


@pytest.fixture
def store(base_url):
    return open_store(f"{base_url}/one")


def fetch(url):
    if url.startswith("file:"):
        return Path(unquote(urlsplit(url).path)).read_bytes()
    return httpx.get(url).raise_for_status().content


@pytest.mark.parametrize("size", [0, 1, 6_000_000])
def test_what_is_put_comes_back_and_can_be_linked_to(store, size):
    data = (bytes(range(256)) * (size // 256 + 1))[:size]
    store.put("a/b/c.png", b"replaced", "image/png")
    store.put("a/b/c.png", data, "image/png")
    assert store.get("a/b/c.png") == fetch(store.url("a/b/c.png", 60)) == data


def test_delete_removes_one_object_and_can_be_repeated(store):
    for key in ("a/1", "a/2"):
        store.put(key, b"x", "text/plain")
    store.delete("a/1")
    store.delete("a/1")
    assert store.get("a/2") == b"x"
    with pytest.raises(ObjectMissing):
        store.get("a/1")


@pytest.mark.parametrize("wanted", [[7], [0, 1, 2], range(0, 150, 37), range(149), []])
def test_folders_are_emptied_and_their_neighbours_are_not(store, base_url, wanted):
    keys = [f"a/{n}/{name}" for n in range(150) for name in ("x", "y/z")] + ["a/7x", "b/7/x"]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: store.put(key, b"x", "text/plain"), keys))
    open_store(f"{base_url}/one-more").put("a/7/x", b"x", "text/plain")
    folders = [f"a/{n}" for n in wanted]
    gone = {key for key in keys if key.startswith(tuple(f"{folder}/" for folder in folders))}
    nested = [f"{folder}/y" for folder in folders]
    assert store.delete_folders([*folders, *nested, "a/none", "c"]) == len(gone)
    assert store.delete_folders(folders) == 0
    assert store.delete_folders(["a", "b"]) == len(keys) - len(gone)
    assert open_store(base_url).get("one-more/a/7/x") == b"x"


def test_prefixes_are_separate(store, base_url):
    store.put("a", b"x", "text/plain")
    assert open_store(base_url).get("one/a") == b"x"
    with pytest.raises(ObjectMissing):
        open_store(f"{base_url}/two").get("a")


@pytest.mark.parametrize("key", ["../two/a", "/a", "a/../../b", "", "a\\b"])
def test_a_key_cannot_leave_the_store(store, key):
    for operation in (
        store.get,
        store.delete,
        lambda k: store.delete_folders([k]),
        lambda k: store.put(k, b"", "a/b"),
    ):
        with pytest.raises(InvalidRequest):
            operation(key)


def test_threads_never_see_half_an_object(store):
    def write_then_read(number):
        store.put("new/folder/a", bytes([number]) * 300_000, "a/b")
        return store.get("new/folder/a")

    with ThreadPoolExecutor(8) as threads:
        assert {(len(d), len(set(d))) for d in threads.map(write_then_read, range(24))} == {
            (300_000, 1)
        }


def test_a_broken_store_is_not_taken_for_a_missing_object(base_url):
    if not base_url.startswith("s3:"):
        Path(base_url + "-broken").write_text("a file, where a folder should be")
    store = open_store(base_url + "-broken")
    for operation in (store.probe, lambda: store.get("a")):
        with pytest.raises(StorageError) as caught:
            operation()
        assert not isinstance(caught.value, ObjectMissing)


def test_s3_refuses_a_link_without_its_signature(s3, bucket):
    if not s3.is_real:
        pytest.skip("moto checks no signature")
    store = open_store(f"s3://{bucket.name}")
    store.put("a", b"x", "text/plain")
    url = store.url("a", 60)
    assert "X-Amz-Expires=60" in url
    assert httpx.get(url.partition("?")[0]).status_code == 403


def test_storage_urls(tmp_path):
    assert normalise_url("s3://bucket/a/") == "s3://bucket/a"
    assert normalise_url((tmp_path / "a b").as_uri()) == normalise_url(f"{tmp_path}/x/../a b/")
    for url in ("gs://bucket", "https://host/bucket", "s3:/bucket", "s3://key:secret@bucket"):
        with pytest.raises(ConfigError, match="must be s3://bucket/prefix or a directory"):
            normalise_url(url)
