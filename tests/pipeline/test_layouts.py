"""Directory layouts, label formats, pixel formats and leakage that occur in public datasets."""

import io
import re
import shlex
import struct
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import tifffile
from harness import draw_texture, save_image, write_table, write_textures
from PIL import Image, ImageEnhance

import pipeline
from capsnet.serving.images import Preprocessing, decode_to_pixels
from pipeline import InputError
from pipeline.config.load import load_config
from pipeline.data.load import load_dataset, load_snapshot
from pipeline.data.records import DataSource, Record, SourceIndex


def describe_path(path, *overrides):
    return pipeline.describe_data("folder", [f"data.path={path}", *overrides])


def get_suggested_settings(path, *overrides):
    """Return the key=value pairs in the error message, as a shell would pass them."""
    with pytest.raises(InputError) as exception_info:
        describe_path(path, *overrides)
    words = re.findall(
        r"'data\.\w+=[^']*'|(?<= )data\.\w+=[^\s']*[^\s'.]", str(exception_info.value)
    )
    return [shlex.split(word)[0] for word in words]


def count_labels(summary):
    return Counter(str(image.label) for image in summary.images)


def get_splits_by(summary, get_key):
    splits = defaultdict(set)
    for image in summary.images:
        splits[get_key(image)].add(image.split)
    return splits


def test_nested_splits_with_unlabeled_images_require_split_paths():
    write_textures("d/my_train/my_train", 30)
    write_textures("d/my_test/my_test", 12, start=100)
    save_image(draw_texture(200), "d/my_pred/my_pred/0.png")
    summary = describe_path("d", *get_suggested_settings("d")[:2])
    assert count_labels(summary) == {"a": 21, "b": 21} and summary.totals["test"] == 12


def test_numbered_classes_in_patient_directories_require_a_label_map():
    for patient in range(4):
        write_textures(f"d/{9000 + patient}", 6, start=10 * patient, classes="01")
    assert count_labels(describe_path("d", get_suggested_settings("d")[0])) == {"0": 12, "1": 12}


def test_splits_from_subdirectories_arrays_and_flags_are_preserved():
    splits = ["train"] * 14 + ["val"] * 6
    paths = [f"d/{'ab'[index % 2]}/{split}/{index}.png" for index, split in enumerate(splits)]
    for index, path in enumerate(paths):
        save_image(draw_texture(index), path)
    rows = [[path, path[2], "/val/" in path] for path in paths]
    images = list(map(draw_texture, range(20)))
    np.savez("a.npz", images=images, labels=np.arange(20) % 2, split=splits)
    for path in "d", "a.npz", write_table("l.csv", ["path", "label", "is_valid"], rows):
        assert describe_path(path).totals["val"] == 6


def test_file_counters_are_not_detected_as_groups():
    for start, split in enumerate(["train", "test"]):
        for index in range(20):
            name = ("lesion", "normal")[index % 2]
            save_image(draw_texture(100 * start + index), f"d/{split}/{name}/{name}_{index}.png")
    assert describe_path("d").totals["test"] == 20


def test_recurring_directory_names_require_choosing_the_class_level():
    write_textures("d/colour", 20)
    write_textures("d/grey", 20, start=100)
    merged, by_patient, inner, outer = get_suggested_settings("d")
    assert count_labels(describe_path("d", merged)) == {"a": 20, "b": 20}
    write_textures("d/sepia", 20, start=200)
    assert sum(describe_path("d", merged, by_patient).groups.values()) == 3
    assert count_labels(describe_path("d", inner)) == {"a": 10, "b": 10}
    assert count_labels(describe_path("d", outer)) == {"colour": 20, "grey": 20, "sepia": 20}


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{label}/{batch}/{index}.png",
        "{label}/images/{index}.png",
        "{label}/mask_{index}.png",
        "{masked}/{masked}_{number}.png",
        "{vehicle}/{number}.png",
        "subject{parity}/{number}.png",
    ],
)
def test_unambiguous_layouts_load_without_settings(template):
    for index in range(24):
        parity, number = index % 2, index // 2
        names = {"label": "ab"[parity], "masked": ("with_mask", "without_mask")[parity]}
        names |= {"vehicle": ("freight train", "car")[parity], "batch": 2020 + number % 3}
        path = template.format(index=index, number=number, parity=parity, **names)
        save_image(draw_texture(index), f"d/{path}")
    assert sorted(count_labels(describe_path("d")).values()) == [12, 12]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{0}/{0} ({1}).png", "{0}/{0} ({1})_mask.png"),
        ("{0}/images/{1}.jpg", "{0}/masks/{1}.png"),
        ("{0}/img_{1}.png", "{0}/seg_{1}.png"),
    ],
)
def test_mask_files_require_data_exclude(image, mask):
    for index in range(20):
        save_image(draw_texture(index), "d/" + image.format("ab"[index % 2], index))
        save_image(draw_texture(index + 100), "d/" + mask.format("ab"[index % 2], index))
    exclusion, _ = get_suggested_settings("d")
    paths = {row.path for row in describe_path("d", exclusion).images}
    assert paths == {str(Path("d", image.format("ab"[i % 2], i)).resolve()) for i in range(20)}
    assert len(describe_path("d", "data.exclude=[]", "data.label_map={}").images) == 40


def test_exclusions_parse_without_quotes_and_apply_to_tables():
    patterns = load_config(
        "folder", ["data.path=d", "data.exclude=[*_mask.png, */masks/*]"]
    ).data.exclude
    assert patterns == ("*_mask.png", "*/masks/*")
    rows = [[file, file.parent.name] for file in write_textures("d", 20).glob("*/*")]
    table = write_table("l.csv", ["path", "label"], [*rows, ["old/gone.png", "a"]])
    assert len(describe_path(table, "data.exclude=old").images) == 20


@pytest.mark.parametrize(
    "format_cell",
    [str, lambda names: '{"choices": ["' + '", "'.join(names) + '"]}' if names[1:] else names[0]],
)
def test_lists_and_objects_in_cells_are_labels(format_cell):
    labels = [["cat"], ["dog"], ["fox"], ["cat", "dog"]] * 6
    for index in range(24):
        save_image(draw_texture(index), f"{index}.png")
    rows = [[f"{index}.png", format_cell(names)] for index, names in enumerate(labels)]
    summary = describe_path(write_table("l.csv", ["image", "labels"], rows))
    assert [image.label for image in summary.images] == labels
    with pytest.raises(InputError, match="not a list of class names"):
        describe_path(write_table("l.csv", ["image", "labels"], [["0.png", '{"a": 1, "b": 0}']]))


def test_arrays_in_cells_are_labels():
    for index in range(18):
        save_image(draw_texture(index), f"{index}.png")
    for cells, expected in (
        (["['a' 'b']", "['a']", "('b',)"], [["a", "b"], ["a"], ["b"]]),
        (["[1, 0, 0]", "[0, 1, 0]", "[0, 0, 1]"], ["0", "1", "2"]),
    ):
        rows = [[f"{index}.png", cell] for index, cell in enumerate(cells * 6)]
        summary = describe_path(write_table("l.csv", ["image", "labels"], rows))
        assert [image.label for image in summary.images] == expected * 6


@pytest.mark.parametrize("prefix", ["/mnt/upload/7/", "C:\\Users\\x\\", "https://host/bucket/"])
def test_foreign_absolute_paths_resolve_by_longest_unique_suffix(prefix):
    rows = [[f"{prefix}{'ab'[i % 2]}/{i // 2}.png", "ab"[i % 2]] for i in range(20)]
    for index in range(20):
        save_image(draw_texture(index), f"images/{'ab'[index % 2]}/{index // 2}.png")
    table = write_table("l.csv", ["image", "label"], rows)
    assert all(Path(image.path).parent.name == image.label for image in describe_path(table).images)
    Path("images/a/3.png").unlink()
    with pytest.raises(InputError, match="line 8: there is no file"):
        describe_path(table)


def test_table_per_split_requires_split_paths():
    for start, (split, count) in enumerate({"train": 20, "valid": 6, "test": 8}.items()):
        for index in range(count):
            save_image(draw_texture(100 * start + index), f"d/{split}/{index}.png")
        rows = [[f"{index}.png", index % 2, 1 - index % 2] for index in range(count)]
        write_table(f"d/{split}/_classes.csv", ["filename", " ripe", " raw"], rows)
    summary = describe_path("d", *get_suggested_settings("d")[:3])
    assert summary.totals == {"train": 20, "val": 6, "test": 8}


def test_class_numbers_match_regardless_of_zero_padding():
    write_textures("d/train", 20, classes=("00000", "00001"))
    for index in range(6):
        save_image(draw_texture(100 + index), f"d/test/{index}.png")
    write_table("d/test/l.csv", ["Filename", "ClassId"], [[f"{i}.png", i % 2] for i in range(6)])
    assert describe_path("d", "data.test_path=d/test/l.csv").counts["test"] == {
        "00000": 3,
        "00001": 3,
    }


def test_split_defined_twice_is_rejected():
    write_textures("d/train", 20)
    write_textures("d/test", 4, start=100)
    with pytest.raises(InputError, match="has its own test split"):
        describe_path("d", f"data.test_path={write_textures('other', 4, start=200)}")


def test_non_binary_indicator_cells_require_a_label_map():
    cells = [["1.0", ""], ["", "1.0"], ["-1.0", "1.0"], ["", ""], ["1.0", "0.0"]] * 6
    for index in range(30):
        save_image(draw_texture(index), f"{index}.png")
    rows = [[f"{index}.png", 50, *row] for index, row in enumerate(cells)]
    table = write_table("l.csv", ["Path", "Age", "A", "B"], rows)
    columns = "data.label_columns=[A,B]"
    (as_absent,) = get_suggested_settings(table, columns)
    for setting, expected in (
        (as_absent, {"['A']": 12, "['B']": 12, "[]": 6}),
        ("data.label_map={-1: 1, '': 0}", {"['A']": 12, "['B']": 6, "['A', 'B']": 6, "[]": 6}),
        ("data.label_map={-1: null, '': 0}", {"['A']": 12, "['B']": 6, "[]": 6}),
    ):
        assert count_labels(describe_path(table, columns, setting)) == expected


def test_a_label_map_renames_merges_and_drops_classes():
    write_textures("d", 40, classes=("cat", "kitten", "no", "blurry"))
    setting = "data.label_map={kitten: cat, no: none, blurry: null}"
    assert count_labels(describe_path("d", setting)) == {"cat": 20, "none": 10}
    with pytest.raises(InputError, match="Did you mean 'kitten'"):
        describe_path("d", "data.label_map={kiten: cat}")


def test_tiff_pages_are_read_as_bands():
    for index in range(12):
        first, *rest = (Image.fromarray(draw_texture(6 * index + page)) for page in range(6))
        Path("d", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        first.save(f"d/{'ab'[index % 2]}/{index}.tif", save_all=True, append_images=rest)
    snapshot = load_snapshot(load_config("folder", ["data.path=d"]).data)
    content = Path("d/a/0.tif").read_bytes()
    expected = np.stack([draw_texture(page) for page in range(6)])
    assert np.array_equal(snapshot.images[0], expected)
    assert np.array_equal(decode_to_pixels(content, snapshot.preprocessing, ""), expected)
    with pytest.raises(ValueError, match="6 pages"):
        decode_to_pixels(content, Preprocessing((1, 32, 32), tiff_tags=True), "")


@pytest.mark.parametrize(
    ("shape", "message", "setting", "expected"),
    [
        ((24, 40, 50), "data.axes=NHWC for 50 bands", "data.axes=NHWC", "50×24×40"),
        ((24, 40, 50), "data.axes=NCHW for 24 bands", "data.axes=NCHW", "24×29×36"),
        ((20, 20, 20), "network is 2-D", "data.axes=NCHW", "20×20×20"),
        ((12, 500), r"image_size=\[12,500\]", "data.image_size=[12,500]", "1×12×500"),
    ],
)
def test_ambiguous_array_shapes_require_a_setting(shape, message, setting, expected):
    images = np.random.RandomState(0).randint(256, size=(12, *shape), dtype=np.uint8)
    np.savez("a.npz", images=images, labels=np.arange(12) % 2)
    with pytest.raises(InputError, match=message):
        describe_path("a.npz")
    assert describe_path("a.npz", setting).notes[0].endswith(expected)


@pytest.mark.parametrize("all_bands", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_and_polarity_apply_at_every_bit_depth(orientation, all_bands):
    stored = draw_texture(0)[:, :24]
    tags = [(274, 3, 1, orientation, True)]
    pixels_16_bit = stored.astype(np.uint16) * 257
    tifffile.imwrite("8-bit.tif", stored, extratags=tags, compression="lzw")
    tifffile.imwrite("rgb.tif", np.dstack([pixels_16_bit] * 3), photometric="rgb", extratags=tags)
    tifffile.imwrite("inverted.tif", ~pixels_16_bit, photometric="miniswhite", extratags=tags)
    entries = struct.pack("<HHIHH", 274, 3, 1, orientation, 0)
    entries += struct.pack("<HHI4s", 282, 2, 3, b"72")  # XResolution, mistyped as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    save_image(stored, "mistyped.jpg", quality=100, exif=exif)
    expected = np.asarray(Image.open(io.BytesIO(Path("8-bit.tif").read_bytes())))
    preprocessing = Preprocessing((1, *expected.shape), all_bands=all_bands, tiff_tags=True)
    for name in "8-bit.tif", "rgb.tif", "inverted.tif", "mistyped.jpg":
        pixels = decode_to_pixels(Path(name).read_bytes(), preprocessing, name)[0]
        assert np.abs(pixels.astype(int) - expected).max() <= 2, name


def test_images_that_an_ancestor_read_as_negatives_count_as_seen():
    for index in range(60):
        Path("d", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        inverted = ~(draw_texture(index).astype(np.uint16) * 257)
        tifffile.imwrite(f"d/{'ab'[index % 2]}/{index}.tif", inverted, photometric="miniswhite")
    data = load_config("folder", ["data.path=d"]).data
    parent = load_dataset(data, snapshot=load_snapshot(data, tiff_tags=False))
    assert set(load_dataset(data).test) - set(parent.test)
    assert set(load_dataset(data, [parent.manifest]).test) <= set(parent.test)


def test_augmented_variants_share_the_split_of_their_original():
    for index in range(120):
        name = f"IMG_{index // 3}_jpg.rf.{index:032x}.png"
        save_image(draw_texture(index), f"d/{'ab'[index // 3 % 2]}/{name}")
    splits = get_splits_by(
        describe_path("d"), lambda image: Path(image.path).name.partition(".")[0]
    )
    assert len(splits) == 40 and all(len(names) == 1 for names in splits.values())


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["png", "jpg"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
        lambda image: ImageEnhance.Brightness(image).enhance(1.25),
        lambda image: ImageEnhance.Brightness(image.rotate(180)).enhance(0.7),
    ],
)
def test_transformed_copies_are_excluded_from_an_explicit_test_set(transform, extension):
    write_textures("d/train", 60)
    write_textures("d/test", 20, start=100)
    for index in range(20):
        copy = np.asarray(transform(Image.fromarray(draw_texture(index))))
        save_image(copy, f"d/test/{'ab'[index % 2]}/copy{index}.{extension}", quality=90)
    summary = describe_path("d")
    names = [Path(image.path).name for image in summary.images if image.split == "left out"]
    assert len(names) == 20 and all(name.startswith("copy") for name in names)
    official = describe_path("d", "data.official_split=true").totals
    assert (official["test"], official["left out"]) == (40, 20)


def test_ungrouped_file_is_reported_and_grouping_stays_enabled():
    for index in range(60):
        save_image(draw_texture(index), f"d/{'ab'[index // 3 % 2]}/patient{index // 3}_{index}.png")
    save_image(draw_texture(100), "d/a/IMG_1.png")
    summary = describe_path("d")
    assert sum(summary.groups.values()) == 20 and "IMG_1.png" in " ".join(summary.notes)


def test_patients_in_the_paths_of_a_table_are_groups():
    rows = [[f"train/patient{i // 3:05}/study{i % 3}/view.png", i % 2] for i in range(60)]
    for index, (path, _) in enumerate(rows):
        save_image(draw_texture(index), path)
    summary = describe_path(write_table("l.csv", ["Path", "label"], rows))
    splits = get_splits_by(summary, lambda image: image.group)
    assert len(splits) == 20 and all(len(names) == 1 for names in splits.values())


def test_equally_frequent_multi_labels_are_not_reported_as_unbalanced():
    labels = np.array([[1, 0]] * 8 + [[0, 1]] * 6 + [[1, 1]] * 34 + [[0, 0]] * 52)
    np.savez("a.npz", images=[draw_texture(index) for index in range(100)], labels=labels)
    assert "unbalanced" not in " ".join(describe_path("a.npz").notes)


def test_registered_source_class_adds_a_format(in_process, monkeypatch):
    from pipeline.data import sources

    class ConcatenatedSource(DataSource):
        @staticmethod
        def accepts(location):
            return location.endswith(".pngs")

        def list_files(self):
            return [Path(self.location)]

        def read_index(self):
            return SourceIndex([Record(str(index), ("ab"[index % 2],)) for index in range(20)])

        def iter_images(self):
            return iter(Path(self.location).read_bytes().split(b"<separator>"))

    images = describe_path(write_textures("d", 20)).images
    expected = {int(Path(image.path).stem): image.split for image in images}
    files = (Path(f"d/{'ab'[index % 2]}/{index}.png").read_bytes() for index in range(20))
    Path("all.pngs").write_bytes(b"<separator>".join(files))
    monkeypatch.setattr(sources, "_SOURCE_CLASSES", [*sources._SOURCE_CLASSES])
    sources.register_source(ConcatenatedSource)
    assert {int(image.path): image.split for image in describe_path("all.pngs").images} == expected
