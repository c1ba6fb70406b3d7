"""Parquet files and Hugging Face dataset directories as data sources."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import SHAPES, draw_shapes, write_shapes
from PIL import Image

from pipeline.config.schema import Data
from pipeline.data import decoding
from pipeline.data.listing import create_listing, open_sources
from pipeline.data.load import load_dataset, load_snapshot
from pipeline.data.records import Split
from pipeline.data.sources.directory import DirectorySource
from pipeline.data.sources.parquet import ParquetSource
from pipeline.errors import InputError


def encode_png(image):
    content = io.BytesIO()
    Image.fromarray(image).save(content, "PNG")
    return content.getvalue()


def make_image_cells(count, seed=0):
    images = draw_shapes(count, seed)[0]
    return [{"bytes": encode_png(image), "path": f"{i}.png"} for i, image in enumerate(images)]


def declare_classes(*names):
    return {"_type": "ClassLabel", "names": list(names)}


def write_shard(file, features=None, **columns):
    """Write `columns`, with images unless they have `image` or `path`. Return the file."""
    if not columns.keys() & {"image", "path"}:
        columns["image"] = make_image_cells(len(next(iter(columns.values()))))
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    table = pa.table(columns, metadata=metadata)
    file = Path(file).absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".arrow":
        with pa.ipc.new_stream(str(file), table.schema) as writer:
            writer.write_table(table, 7)
    else:
        pq.write_table(table, file, row_group_size=7)
    return file


def make_data(path, **settings):
    return Data(name="folder", path=str(path), **settings)


def open_table(path, strict=True, **settings):
    return open_sources(make_data(path, **settings), strict)[Split.TRAIN]


def list_labels(path, **settings):
    return [record.labels for record in open_table(path, **settings).read_index().records]


@pytest.mark.parametrize("form", ["hub", "arrow", "binary", "paths", "struct_paths", "partitioned"])
def test_splits_equal_those_of_a_directory(form):
    directory = write_shapes("images", 45)
    cells, labels = make_image_cells(45), draw_shapes(45)[1].tolist()
    names = [SHAPES[label] for label in labels]
    paths = [f"images/{name}/{index}.png" for index, name in enumerate(names)]
    location = "table"
    if form in ("hub", "arrow"):
        template = "data/train-{:05}-of-00002.parquet"
        template = template if form == "hub" else "train/data-{:05}-of-00002.arrow"
        for index, rows in enumerate([slice(20), slice(20, None)]):
            features = {"kind": declare_classes(*SHAPES)}
            file = f"table/{template.format(index)}"
            write_shard(file, features, image=cells[rows], kind=labels[rows])
    elif form == "partitioned":
        pq.write_to_dataset(pa.table({"image": cells, "label": names}), "table", ["label"])
    else:
        images = {
            "binary": [cell["bytes"] for cell in cells],
            "paths": paths,
            "struct_paths": [{"bytes": None, "path": path} for path in paths],
        }
        location = write_shard("table.parquet", image=images[form], label=names)
    expected, actual = load_dataset(make_data(directory)), load_dataset(make_data(location))
    assert actual.fingerprints == expected.fingerprints
    assert np.array_equal(
        actual.snapshot.images[actual.val], expected.snapshot.images[expected.val]
    )


def test_file_names_give_splits_and_metadata_gives_class_order():
    features = {"label": declare_classes("tench, Tinca tinca", "shark", "shark, white", "unused")}
    write_shard("hub/data/train-00000-of-00001.parquet", features, label=[2, 1, 0])
    write_shard("hub/data/validation-00000-of-00001.parquet", features, label=[0])
    write_shard("hub/data/test-00000-of-00001.parquet", features, label=[-1, 1, -1])
    listing = create_listing(open_sources(make_data("hub")))
    assert listing.classes == features["label"]["names"][:3]
    assert listing.labels.tolist() == [1, 2, 1, 0, 0]
    assert listing.source_splits.tolist() == [2, 0, 0, 0, 1]
    assert listing.ids[0].endswith("test-00000-of-00001.parquet[1]")
    assert next(listing.iter_images()) == make_image_cells(3)[1]["bytes"]
    assert "2 test rows have no label and are not used" in listing.notes


@pytest.mark.parametrize(
    ("cells", "feature", "expected"),
    [
        ([3, 10], None, [("3",), ("10",)]),
        ([-1.0, 1.0], None, [("-1",), ("1",)]),
        (["cat;dog", "cat"], None, [("cat", "dog"), ("cat",)]),
        ([["a, b", "it's"], []], None, [("a, b", "it's"), ()]),
        ([[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]], None, [("1", "2"), ("0",)]),
        ([[0, 1], [1, 0]], {"feature": declare_classes("a", "b")}, [("a", "b"), ("a", "b")]),
        ([[1], []], [declare_classes("a", "b")], [("b",), ()]),
    ],
)
def test_label_types(cells, feature, expected):
    file = write_shard("t.parquet", feature and {"labels": feature}, labels=cells)
    assert list_labels(file) == expected


def test_csv_settings_apply_to_columns():
    file = write_shard(
        "t.parquet",
        label=[0, 1, 2, -1],
        split=["train", "val", "train", "test"],
        patient_id=[7, 8, 7, 9],
        site=["x", "y", "x", "z"],
    )
    listing = create_listing(open_sources(make_data(file, label_map={0: "cat", 2: None})))
    assert (listing.classes, listing.groups) == (["1", "cat"], ["7", "8"])
    assert listing.source_splits.tolist() == [Split.TRAIN, Split.VAL]
    assert create_listing(open_sources(make_data(file, group="site"))).groups == ["x", "y", "x"]
    assert list_labels(file, exclude="1.png") == [("0",), ("2",)]


def test_ambiguous_layouts_name_the_deciding_setting():
    features = {"fine": declare_classes("a", "b"), "coarse": declare_classes("c")}
    columns = {"image": make_image_cells(2), "mask": make_image_cells(2, 1)}
    write_shard("hub/full/train-0.parquet", features, fine=[0, 1], coarse=[0, 0], **columns)
    write_shard("hub/full/extra-0.parquet", features, fine=[0, 1], coarse=[0, 0], **columns)
    write_shard("hub/small/train-0.parquet", label=[0])
    with pytest.raises(InputError, match=r"'full', 'small'.*data\.path="):
        list_labels("hub")
    settings = {}
    for name, value in ("image_column", "mask"), ("exclude", "extra-*"), ("label_columns", "fine"):
        with pytest.raises(InputError, match=f"data.{name}="):
            list_labels("hub/full", **settings)
        settings[name] = value
    assert list_labels("hub/full", **settings) == [("a",), ("b",)]
    assert next(open_table("hub/full", **settings).iter_images()) == columns["mask"][0]["bytes"]


def test_invalid_tables_name_the_cause():
    Path("pointer.parquet").write_text("version 1\noid sha256:0\n")
    features = {"label": declare_classes("a", "b")}
    write_shard("partial/train-00000-of-00002.parquet", label=[0])
    null_images = pa.array([None, None], pa.binary())
    cases = {
        "pointer.parquet": "Git LFS",
        "partial": "has 1 file.*declare '2'",
        write_shard("a.parquet", features, label=[0, 2]): r"a.parquet\[1\]: the label is 2",
        write_shard("b.parquet", features, label=[0, -1]): r"b.parquet\[1\].* has no label",
        write_shard("c.parquet", image=null_images, label=[0, 1]): r"c.parquet\[0\] has no image",
        write_shard("d.parquet", image=[[1, 2]], label=[0]): "no column of image files",
        write_shard("e.parquet", {"label": declare_classes("a", "a")}, label=[0, 1]): "several",
    }
    for location, message in cases.items():
        with pytest.raises(InputError, match=message):
            load_snapshot(make_data(location))


def test_image_directory_with_a_parquet_file_stays_a_directory():
    write_shard(write_shapes("images", 3) / "export.parquet", label=[0, 1])
    assert type(open_table("images")) is DirectorySource
    write_shard("hub/data/train-00000-of-00001.parquet", label=[0, 1])
    Path("hub/README.md").touch()
    Path("hub/teaser.png").touch()
    assert type(open_table("hub")) is ParquetSource


def test_index_reads_no_image_bytes():
    file = write_shard("t.parquet", label=[0, 1])
    column = pq.read_metadata(file).row_group(0).column(1)
    assert column.path_in_schema == "image.bytes"
    with file.open("r+b") as stream:
        stream.seek(column.dictionary_page_offset)
        stream.write(bytes(column.total_compressed_size))
    assert list_labels(file) == [("0",), ("1",)]
    with pytest.raises(InputError, match="Cannot read"):
        list(open_table(file).iter_images())


def test_decoding_prefetches_a_bounded_number_of_bytes(monkeypatch):
    contents = [cell["bytes"] for cell in make_image_cells(30)]
    monkeypatch.setattr(decoding, "MAX_PREFETCH_BYTES", len(contents[0]) * 3)
    images = (("", content) for content in contents)
    results = decoding.decode_images(images, decoding.Preprocessing((1, 24, 24)))
    next(results)
    assert len(list(images)) > 20
    assert len(list(results)) < 10


def test_changed_external_image_invalidates_the_snapshot():
    write_shapes("images", 2)
    cells = [{"bytes": None, "path": f"images/{path}.png"} for path in ("bar/0", "box/1")]
    table = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    data = make_data(write_shard("t.parquet", image=table, label=[0, 1]))
    digests = load_snapshot(data).digests
    write_shapes("images", 1, seed=1)
    assert (load_snapshot(data).digests == digests).tolist() == [False, True]


def test_inputs_keep_every_row_and_column():
    cells = make_image_cells(1)
    file = write_shard("t.parquet", image=[*cells, None], order=[7, 8], tags=[[1.5], None])
    first, second = open_table(file, strict=False).iter_inputs()
    assert first == (f"{file}[0]", cells[0]["bytes"], {"image": "0.png", "order": 7, "tags": [1.5]})
    assert isinstance(second.image, InputError)
    assert second.cells == {"image": None, "order": 8, "tags": None}
    assert len(load_snapshot(make_data(file), strict=False).ids) == 2

    directory = write_shapes("images", 1)
    file = write_shard("paths.parquet", path=["gone.png", "images/bar/0.png"])
    missing, found = open_table(file, strict=False).iter_inputs()
    assert missing.name == "gone.png" and "there is no file" in str(missing.image)
    assert found == ("images/bar/0.png", directory / "bar/0.png", {"path": "images/bar/0.png"})
