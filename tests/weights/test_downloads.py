import hashlib
import io
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from ctxviolence import DownloadError, OptionError, fetch_dataset, fetch_weights
from ctxviolence.datasets import catalog
from ctxviolence.pipeline.weight_catalog import WEIGHT_SOURCES, get_weight_source
from ctxviolence.support.files import hash_file, hash_value
from ctxviolence.weights import hub
from ctxviolence.weights.directory import WeightsDirectory
from ctxviolence.weights.source import WeightSource
from tests.conftest import send_response

CONTENT = b"hello\n"
GIT_SHA1 = "ce013625030ba8dba906f756967f9e9ca394464a"  # from git hash-object


@pytest.fixture
def publish_file(serve, monkeypatch):
    def publish_file(handle_request, **checksum):
        source = WeightSource(
            "w.pt", serve(handle_request), "", alternative="--backup nano", **checksum
        )
        monkeypatch.setitem(WEIGHT_SOURCES, "w.pt", source)
        return source

    return publish_file


@pytest.mark.parametrize(
    "checksum", [{"git_sha1": GIT_SHA1}, {"sha256": hashlib.sha256(CONTENT).hexdigest()}]
)
def test_file_is_downloaded_again_only_if_the_cached_copy_is_corrupt(
    checksum, publish_file, tmp_path
):
    requests = []
    source = publish_file(
        lambda handler: send_response(handler, requests.append(1) or CONTENT), **checksum
    )
    cache = WeightsDirectory(tmp_path, is_user_managed=False)
    assert cache.ensure_file(source).published
    assert cache.ensure_file(source).published and len(requests) == 1
    (tmp_path / "w.pt").write_bytes(b"modified")
    assert WeightsDirectory(tmp_path, is_user_managed=True).ensure_file(source).published is False
    assert cache.ensure_file(source).published and len(requests) == 2


@pytest.mark.parametrize(
    ("response", "checksum"),
    [
        ({"body": b"other"}, GIT_SHA1),
        ({"status": 404}, GIT_SHA1),
        ({"body": b"hel", "content_length": 6}, None),
        ({"body": b"<html>Quota exceeded"}, None),
    ],
)
def test_failed_download_leaves_no_file_and_gives_advice(
    response, checksum, publish_file, tmp_path
):
    source = publish_file(lambda handler: send_response(handler, **response), git_sha1=checksum)
    with pytest.raises(DownloadError, match=f"save it as {tmp_path}/w.pt, or use --backup nano"):
        WeightsDirectory(tmp_path, is_user_managed=False).ensure_file(source)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("configured", "expected"), [(1_500_000_000, 86_400), (30, 30)])
def test_hub_timeout_is_capped_at_one_day(configured, expected, monkeypatch, tmp_path):
    from huggingface_hub import constants

    timeouts = []
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", configured)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda *_, **__: timeouts.append(constants.HF_HUB_ETAG_TIMEOUT) or tmp_path,
    )
    (tmp_path / "preprocessor_config.json").touch()
    hub.download_model("hf:a/b", tmp_path)
    assert timeouts == [expected]


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    """Serve files by revision into a cache with Hugging Face's layout."""
    revisions = {}

    def download_snapshot(repository, revision, allow_patterns):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        snapshot = root / "snapshots" / (revision or "latest")
        snapshot.mkdir(parents=True, exist_ok=True)
        for name, text in revisions[snapshot.name].items():
            if any(map(Path(name).match, allow_patterns)):
                (snapshot / name).write_text(text)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text("latest")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    return revisions


def test_xclip_is_unchanged_by_a_new_upstream_commit(mock_hub, tmp_path):
    import huggingface_hub

    names = ("config.json", "preprocessor_config.json", "model.safetensors")
    pinned_files = {name: name for name in (*names, "processor_config.json")}
    mock_hub["a2e27a78a2b5d802e894b8a1ef14f3a8ce490963"] = pinned_files
    mock_hub["latest"] = dict.fromkeys(names, "changed")
    huggingface_hub.snapshot_download("microsoft/xclip-base-patch32", None, ["*"])
    (file,) = fetch_weights(["hf:microsoft/xclip-base-patch32"], weights=tmp_path)
    directory = WeightsDirectory.from_option(tmp_path).get_path(file.name)
    assert [(directory / name).read_text() for name in names] == list(names)
    assert file.sha256 == hash_value([hash_file(directory / name) for name in names])
    (directory / "processor_config.json").write_text("{}")
    assert hub.hash_model(directory) == file.sha256


def test_processor_config_of_transformers_5_is_accepted(mock_hub, tmp_path):
    mock_hub["latest"] = {
        "config.json": "{}",
        "processor_config.json": '{"image_processor": {"image_mean": [0.4], "image_std": [0.2]}}',
        "model.safetensors": "",
    }
    fetch_weights(["hf:a/b"], weights=tmp_path, to=tmp_path / "usb")
    assert hub.read_normalization(tmp_path / "usb/a--b") == ([0.4], [0.2])


def test_weights_are_copied_for_an_offline_machine(publish_file, tmp_path):
    publish_file(lambda handler: send_response(handler, CONTENT), git_sha1=GIT_SHA1)
    model = tmp_path / "weights/a--b"
    model.mkdir(parents=True)
    for name in ("config.json", "preprocessor_config.json", "model.safetensors", "../yolo11n.pt"):
        (model / name).write_text(name)
    fetch_weights(
        ["w.pt", "yolo11n.pt", "hf:a/b"], weights=tmp_path / "weights", to=tmp_path / "usb"
    )
    assert all(
        WeightsDirectory.from_option(tmp_path / "usb").inspect_file(get_weight_source(name))
        for name in ("w.pt", "yolo11n.pt", "hf:a/b")
    )
    with pytest.raises(OptionError):
        fetch_weights(["hf:../x"], weights=tmp_path)


def test_unpublished_file_must_be_in_the_weights_directory(tmp_path):
    with pytest.raises(OptionError, match="not a published file"):
        fetch_weights(["custom.pt"], weights=tmp_path)
    (tmp_path / "custom.pt").write_bytes(CONTENT)
    assert fetch_weights(["custom.pt"], weights=tmp_path)[0].published is None
    assert get_weight_source("yolo11s.pt").url.endswith("/yolo11s.pt")


def test_dataset_archive_is_extracted_atomically(serve, monkeypatch, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as contents:
        for name in ("repo-main/fight/fi001.mp4", "repo-main/noFight/nofi001.mp4"):
            contents.writestr(name, name)
    url = serve(lambda handler: send_response(handler, archive.getvalue()))
    entry = replace(catalog.PUBLIC_DATASETS["surveillance-fight"], archive_url=url)
    monkeypatch.setitem(catalog.PUBLIC_DATASETS, "surveillance-fight", entry)
    with pytest.raises(DownloadError, match="2 clips, not 300"):
        fetch_dataset("surveillance-fight", to=tmp_path)
    assert not list(tmp_path.iterdir())
    monkeypatch.setitem(catalog.PUBLIC_DATASETS, "surveillance-fight", replace(entry, clip_count=2))
    assert (fetch_dataset("surveillance-fight", to=tmp_path) / "fight/fi001.mp4").exists()
    with pytest.raises(DownloadError, match="zenodo"):
        fetch_dataset("bus-violence", to=tmp_path)
