"""Zip files and s3:// URIs as data. The S3 tests run SeaweedFS, and skip without `weed`."""

import shutil
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import draw_texture, find_free_port, save_image, start_capsnet, wait_until, write_table

from benchmarks import seaweedfs
from benchmarks.seaweedfs import upload_path
from pipeline import InputError
from pipeline.config.load import load_config, parse_data_overrides
from pipeline.config.schema import Data
from pipeline.data.cache_pruning import inspect_cache
from pipeline.data.load import load_dataset, load_snapshot, locate_manifest
from pipeline.data.mirrors import archives, s3
from pipeline.data.sources import open_source
from pipeline.data.summary import summarize_dataset

NAMES = [f"{('cat', 'café')[i % 2]}/patient{i // 4} #{i}%20.png" for i in range(40)]


@pytest.fixture
def photos():
    for index, name in enumerate(NAMES):
        save_image(draw_texture(index), f"photos/{name}")
    return Path("photos").absolute()


@pytest.fixture(scope="session")
def s3_variables():
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    with seaweedfs.run_seaweedfs() as variables:
        yield variables


@pytest.fixture
def prefix(s3_variables, monkeypatch):
    """An unused prefix on the server. Downloads do not wait for a new object's timestamp."""
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    return uuid.uuid4().hex


def requires_s3(test):
    return pytest.mark.slow(pytest.mark.xdist_group("seaweedfs")(test))


def make_data(path, **settings):
    return Data(name="folder", path=str(path), **settings)


def describe_images(path, root=None, **settings):
    """Return the label, split and group of each image, by its name relative to `root`."""
    data = make_data(path, **settings)
    images = summarize_dataset(load_dataset(data), data).images
    return {
        row.path.removeprefix(f"{root or data.path}/"): (row.label, row.split, row.group)
        for row in images
    }


def list_inputs(location):
    return list(open_source("PATH", str(location), Data(), strict=False).iter_inputs())


def write_zip(file, members, **attributes):
    """Write `members` by name, with `attributes` in the last one's central directory entry."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        for name, value in attributes.items():
            setattr(archive.filelist[-1], name, value)
    return Path(file).absolute()


def read_members(photos, wrapper=""):
    return {wrapper + name: (photos / name).read_bytes() for name in NAMES}


def write_labels(file, directory=""):
    return write_table(file, ["path", "label"], [[directory + n, n.split("/")[0]] for n in NAMES])


def get_change_times(home):
    files = [*home.glob("cache/mirrors/s3/**/*"), *home.glob("cache/mirrors/zip/**/*")]
    return {file: file.stat().st_ctime_ns for file in files if file.is_file()}


@pytest.mark.parametrize("wrapper", ["", "export/v2/"])
def test_zip_has_the_splits_and_groups_of_its_directory(photos, wrapper):
    extras = {"__MACOSX/cat/._1.png": b"resource fork", ".DS_Store": b""}
    file = write_zip("photos.ZIP", read_members(photos, wrapper) | extras)
    expected = describe_images(photos)
    assert len({group for _, _, group in expected.values()}) == 10
    assert describe_images(file, file / wrapper) == expected
    assert {row.name for row in list_inputs(file)} == {f"{file}/{wrapper}{n}" for n in NAMES}


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_zip_names_without_the_utf8_flag_are_decoded(photos, encoding):
    encoded = "café".encode(encoding)
    placeholder = "X" * len(encoded)
    members = {
        name.replace("café", placeholder).replace("/", "\\"): content
        for name, content in read_members(photos).items()
    }
    file = write_zip("photos.zip", members)
    file.write_bytes(file.read_bytes().replace(f"{placeholder}\\".encode(), encoded + b"\\"))
    assert describe_images(file) == describe_images(photos)


def test_paths_inside_a_zip_select_a_table_a_split_or_the_images(photos):
    table = write_labels("labels.csv")
    expected = describe_images(table, photos, image_folder=str(photos))
    file = write_zip("photos.zip", read_members(photos) | {"labels.csv": table.read_bytes()})
    assert describe_images(file / "labels.csv", file) == expected
    assert describe_images(table, file, image_folder=str(file)) == expected
    with pytest.raises(InputError, match=f"is {file}/train, which does not exist"):
        describe_images(file / "train")
    members = read_members(photos)
    file = write_zip(file, {("holdout/" * (i < 4)) + n: members[n] for i, n in enumerate(NAMES)})
    images = describe_images(file, test_path=str(file / "holdout"))
    test_names = {name for name, (_, split, _) in images.items() if split == "test"}
    assert test_names == {f"holdout/{name}" for name in NAMES[:4]}


def test_changed_zip_is_unpacked_again_and_errors_name_the_member(photos, home):
    members = read_members(photos)
    file = write_zip("photos.zip", members)
    describe_images(file)
    change_times = get_change_times(home)
    describe_images(file)
    assert get_change_times(home) == change_times
    del members[NAMES[0]]
    assert describe_images(write_zip(file, members)).keys() == set(NAMES[1:])
    with pytest.raises(InputError, match=f"^{file}/{NAMES[1]} "):
        describe_images(write_zip(file, members | {NAMES[1]: bytes(len(members[NAMES[1]]))}))
    with pytest.raises(InputError, match=f"class directory {file}/dog has no images"):
        describe_images(write_zip(file, members | {"dog/": b""}))


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("../outside.png", {}, "outside the archive"),
        ("cat\\..\\..\\outside.png", {}, "outside the archive"),
        ("{directory}/outside.png", {}, "outside the archive"),
        ("cat/2.png", {"flag_bits": 1}, "is encrypted"),
        ("cat/2.png", {"file_size": 5 * 2**30}, "5.0 GiB, and the limit is 4 GiB"),
        ("cat/2.png", {"compress_type": 9}, "compression method 9"),
        ("./cat/1.png", {}, "two different members"),
        ("cat", {}, "both a file and a directory"),
    ],
)
def test_invalid_zip_member_is_refused_before_unpacking(tmp_path, name, attributes, message):
    members = {"cat/1.png": b"first", name.format(directory=tmp_path): b"second"}
    with pytest.raises(InputError, match=message):
        describe_images(write_zip("bad.zip", members, **attributes))
    assert not list(tmp_path.rglob("*.png"))


def test_oversized_truncated_and_corrupt_zips_are_refused(photos, monkeypatch):
    members = read_members(photos)
    with pytest.raises(InputError, match=r"corrupt.*patient9 #39"):
        describe_images(write_zip("a.zip", members, file_size=10))
    file = write_zip("b.zip", members)
    Path("c.zip").write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"c\.zip is truncated"):
        describe_images("c.zip")
    monkeypatch.setattr(archives, "MAX_TOTAL_BYTES", 1000)
    with pytest.raises(InputError, match=r"b\.zip unpacks to .* the limit is"):
        describe_images(file)


def test_pruning_keeps_the_copies_of_runs_and_of_current_readers(photos, home):
    members = read_members(photos)
    byte_count = sum(map(len, members.values()))
    used_key = load_snapshot(make_data(write_zip("used.zip", members))).cache_key
    change_times = get_change_times(home)
    source = open_source("PATH", str(write_zip("other.zip", members)), Data())
    source.list_files()
    assert inspect_cache({used_key}, prune=True).mirror_bytes == 2 * byte_count
    del source
    usage = inspect_cache({used_key}, prune=True)
    assert usage.mirror_bytes == usage.unused_bytes == byte_count
    assert get_change_times(home) == change_times
    assert inspect_cache((), prune=True).mirror_bytes == 0


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("gs://bucket/photos", "gs:// URIs are not supported"),
        ("s3://me:hunter22@bucket/photos", "AWS_ACCESS_KEY_ID"),
        ("s3://127.0.0.1:9000/photos", "AWS_ENDPOINT_URL"),
        ("s3://bucket/../photos", "component"),
    ],
)
def test_invalid_uri_is_refused(uri, message):
    for parse in lambda: load_config("folder", [f"data.path={uri}"]), lambda: list_inputs(uri):
        with pytest.raises(InputError, match=message) as exception_info:
            parse()
        assert "hunter22" not in str(exception_info.value)


@requires_s3
def test_s3_containers_have_the_splits_and_groups_of_the_directory(photos, prefix):
    expected = describe_images(photos)
    uri = upload_path(photos, f"{prefix}/photos")
    assert describe_images(f"{uri}/") == expected
    archive = upload_path(write_zip("a.zip", read_members(photos, "photos/")), f"{prefix}/a.zip")
    assert describe_images(archive, f"{archive}/photos") == expected
    assert describe_images(f"{archive}/photos") == expected
    assert describe_images(write_labels("a.csv"), uri, image_folder=uri) == expected
    for name, directory in ("b.csv", ""), ("c/c.csv", "../photos/"), ("d/d.csv", f"{uri}/"):
        table = upload_path(write_labels("a.csv", directory), f"{prefix}/{name}")
        assert describe_images(table, uri) == expected
    labels, _, groups = zip(*(expected[name] for name in NAMES), strict=True)
    np.savez("a.npz", images=list(map(draw_texture, range(40))), labels=labels, patient_id=groups)
    arrays = upload_path(Path("a.npz"), f"{prefix}/a.npz")
    assert describe_images(arrays) == {f"{arrays}[{i}]": expected[n] for i, n in enumerate(NAMES)}
    (row,) = list_inputs(f"{uri}/{NAMES[0]}")
    assert row.name == f"{uri}/{NAMES[0]}"
    assert row.image.read_bytes() == (photos / NAMES[0]).read_bytes()


@requires_s3
def test_s3_table_downloads_only_its_images_and_notices_a_deletion(photos, prefix, home):
    write_labels(photos / "labels.csv")
    save_image(draw_texture(99), photos / "cat/unlisted.png")
    uri = upload_path(photos, prefix)
    describe_images(f"{uri}/labels.csv")
    assert len(get_change_times(home)) == len(NAMES) + 1
    seaweedfs.open_filesystem().delete_file(f"data/{prefix}/{NAMES[0]}")
    with pytest.raises(InputError, match=f"^{uri}/labels.csv, line 2: there is no file {uri}/cat"):
        describe_images(f"{uri}/labels.csv")


@requires_s3
def test_s3_downloads_only_changes_and_a_manifest_finds_its_images(photos, prefix, home):
    uri = upload_path(photos, prefix)
    dataset = load_dataset(parse_data_overrides([f"data.path={uri}"]))
    change_times = get_change_times(home)
    save_image(draw_texture(99), "new.png")
    upload_path(Path("new.png"), f"{prefix}/{NAMES[0]}")
    seaweedfs.open_filesystem().delete_file(f"data/{prefix}/{NAMES[1]}")
    assert describe_images(uri).keys() == set(NAMES) - {NAMES[1]}
    changed = get_change_times(home).items() - change_times.items()
    assert [file.read_bytes() for file, _ in changed] == [Path("new.png").read_bytes()]
    shutil.rmtree(home)
    located = locate_manifest(dataset.manifest, Data(**dataset.manifest.settings))
    assert sum(map(len, located.splits.values())) == len(NAMES) - 2


@requires_s3
def test_s3_object_replaced_within_one_second_is_downloaded_again(prefix, monkeypatch):
    monkeypatch.setattr(s3, "TIMESTAMP_RESOLUTION_SECONDS", 1)
    time.sleep(1 - time.time() % 1)
    for content in b"first", b"other":
        Path("file").write_bytes(content)
        assert s3.download_location(upload_path(Path("file"), prefix)).read_bytes() == content


@requires_s3
def test_s3_paged_download_survives_a_kill_and_concurrent_readers(prefix, home):
    Path("many/cat").mkdir(parents=True)
    for index in range(1010):
        Path(f"many/cat/{index}.png").write_text(str(index))
    uri = upload_path(Path("many"), prefix)
    command = start_capsnet("data", f"data.path={uri}")
    wait_until(lambda: next(home.glob("cache/mirrors/s3/*/*/cat/*"), None))
    command.kill_processes()
    assert len(get_change_times(home)) < 1010
    with ThreadPoolExecutor(2) as executor:
        for rows in executor.map(list_inputs, [uri, uri]):
            assert len(rows) == 1010
            assert all(row.name == f"{uri}/cat/{row.image.read_text()}.png" for row in rows)


@requires_s3
def test_s3_errors_name_the_cause(prefix, monkeypatch):
    with pytest.raises(InputError, match="the bucket 'missing' does not exist"):
        describe_images("s3://missing/photos")
    with pytest.raises(InputError, match=f"s3://data/{prefix} does not exist"):
        describe_images(f"s3://data/{prefix}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "incorrect-secret")
    with pytest.raises(s3.S3Error, match=r"ACCESS_DENIED.*AWS_SECRET_ACCESS_KEY"):
        describe_images("s3://data/ready")
    endpoint = f"http://127.0.0.1:{find_free_port()}"
    for name in "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3":
        monkeypatch.setenv(name, endpoint)
    with pytest.raises(s3.S3Error, match=f"NETWORK_CONNECTION.*{endpoint}"):
        describe_images("s3://data/ready")


def test_unpacked_copies_are_readable_only_by_their_owner(photos, home):
    load_snapshot(make_data(write_zip("photos.zip", read_members(photos))))
    assert (home / "cache" / "mirrors").stat().st_mode & 0o777 == 0o700
