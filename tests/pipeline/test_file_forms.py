"""Table and image formats load as the reference does, or raise an error that names a setting."""

import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from harness import SHAPES, draw_shapes, save_image, write_shapes, write_table

from capsnet.serving.images import Preprocessing, decode_to_pixels
from pipeline import InputError
from pipeline.config.schema import Data
from pipeline.data.cache import SEALED_MTIME
from pipeline.data.load import load_dataset

IMAGES, LABELS = draw_shapes(60)
CLASS_NAMES = [SHAPES[label] for label in LABELS]
PATHS = [f"clean/{name}/{index}.png" for index, name in enumerate(CLASS_NAMES)]
ONE_HOT = np.eye(3, dtype=int)[LABELS].tolist()
FLAT_PIXELS = IMAGES.reshape(60, -1).tolist()


def load_path(path, **settings):
    return load_dataset(Data(name="folder", path=str(path), **settings))


@pytest.fixture
def reference():
    """The images as 8-bit PNG files in class directories."""
    return load_path(write_shapes("clean", 60))


def write_image_files(directory, write_image, extension):
    for index, (image, name) in enumerate(zip(IMAGES, CLASS_NAMES, strict=True)):
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        write_image(image, Path(directory, name, f"{index}.{extension}"))
    return directory


def assert_pixels_close(dataset, reference, tolerance=0):
    for actual, expected in zip(dataset.snapshot.images, reference.snapshot.images, strict=True):
        assert np.abs(actual[0].astype(int) - expected[0]).max() <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "make_row"),
    [
        (["path", *SHAPES], lambda i: [PATHS[i], *ONE_HOT[i]]),
        (["image", "age", *SHAPES], lambda i: [PATHS[i], 30 + i, *map(float, ONE_HOT[i])]),
        (
            ["", "file", *SHAPES],
            lambda i: [i, PATHS[i], *("TRUE" if flag else "" for flag in ONE_HOT[i])],
        ),
        (["id", "label"], lambda i: [i, CLASS_NAMES[i]]),
        (["Image ID", "breed"], lambda i: [f"{i}.png", CLASS_NAMES[i]]),
        (
            ["label", *(f"pixel{i}" for i in range(576))],
            lambda i: [CLASS_NAMES[i], *FLAT_PIXELS[i]],
        ),
        (["emotion", "pixels"], lambda i: [CLASS_NAMES[i], " ".join(map(str, FLAT_PIXELS[i]))]),
    ],
)
def test_table_formats_match_the_reference_dataset(reference, header, make_row):
    dataset = load_path(write_table("l.csv", header, map(make_row, range(60))))
    assert dataset.fingerprints == reference.fingerprints
    assert np.array_equal(
        dataset.snapshot.images[dataset.val], reference.snapshot.images[reference.val]
    )


def test_numbered_one_hot_columns_are_classes(reference):
    names = ["label1", "label2", "label3"]
    rows = ([path, *flags] for path, flags in zip(PATHS, ONE_HOT, strict=True))
    snapshot = load_path(write_table("l.csv", ["path", *names], rows)).snapshot
    assert snapshot.classes == names and np.array_equal(snapshot.labels, LABELS)


def test_space_is_inferred_as_separator_if_each_token_occurs_alone(reference):
    def read_classes(*tags, **settings):
        rows = ([file, tags[i % len(tags)]] for i, file in enumerate(PATHS))
        table = write_table("l.csv", ["image", "label"], rows)
        return load_path(table, **settings).snapshot.classes

    assert read_classes("bar", "post", "bar post") == ["bar", "post"]
    assert read_classes("sea lion", "lion", "polar bear") == ["lion", "polar bear", "sea lion"]
    ambiguous_tags = "orange", "juice", "orange juice", "ice cream"
    with pytest.raises(InputError, match=r"'orange juice' one class or several.*separator=space"):
        read_classes(*ambiguous_tags)
    assert len(read_classes(*ambiguous_tags, label_separator="|")) == 4
    classes = read_classes(*ambiguous_tags, label_separator="space")
    assert classes == ["cream", "ice", "juice", "orange"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "make_row", "setting", "value"),
    [
        (["id", "dx", "site"], lambda i: [i, CLASS_NAMES[i], "arm"], "label_columns", "dx"),
        (
            ["path", *SHAPES, "male"],
            lambda i: [PATHS[i], *ONE_HOT[i], i % 2],
            "label_columns",
            SHAPES,
        ),
        (
            ["label", "pixels"],
            lambda i: [CLASS_NAMES[i], str(FLAT_PIXELS[i] * 3)],
            "table_shape",
            (3, 24, 24),
        ),
    ],
)
def test_ambiguous_table_error_names_the_resolving_setting(
    reference, header, make_row, setting, value
):
    file = write_table("l.csv", header, map(make_row, range(60)))
    with pytest.raises(InputError, match=f"data.{setting}="):
        load_path(file)
    assert load_path(file, **{setting: value}).fingerprints == reference.fingerprints


def test_malformed_label_cells_create_no_spurious_classes(reference):
    def read_classes(header, make_row, **settings):
        rows = ([file, *make_row(i)] for i, file in enumerate(PATHS))
        return load_path(write_table("l.csv", ["path", *header], rows), **settings).snapshot.classes

    assert read_classes(["label"], lambda i: [["0", "1.0", "0.0", "1"][i % 4]]) == ["0", "1"]
    with pytest.raises(InputError, match="has no label"):
        read_classes(["label"], lambda i: [CLASS_NAMES[i] if i else "#N/A"])
    with pytest.raises(InputError, match=r"0 or 1, not '-1'"):
        read_classes(["a", "b"], lambda i: [i % 3 - 1, i % 2], label_columns=("a", "b"))
    with pytest.raises(InputError, match="one class or several"):
        read_classes(["tags"], lambda i: [["clear primary", "haze primary"][i % 2]])


def test_ambiguous_image_id_requires_image_folder(reference):
    write_shapes("other", 3, seed=1)
    file = write_table("l.csv", ["id", "label"], enumerate(CLASS_NAMES))
    with pytest.raises(InputError, match=r"line 2: 0 could be.*data\.image_folder"):
        load_path(file)
    assert load_path(file, image_folder="clean").fingerprints == reference.fingerprints


def to_rgb(image):
    return np.dstack([image] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "write_image"),
    [
        ("png", lambda image, file: save_image(image.astype("u2") * 4, file)),
        ("tif", lambda image, file: save_image(image.astype("u2") * 2 + 29_000, file)),
        ("tif", lambda image, file: save_image(image.astype("f4") * 4 - 1000, file)),
        (
            "tif",
            lambda image, file: tifffile.imwrite(
                file, to_rgb(image.astype("u2") * 4), compression="lzw"
            ),
        ),
        (
            "png",
            lambda image, file: file.write_bytes(
                imagecodecs.png_encode(to_rgb(image.astype("u2") * 4))
            ),
        ),
        ("png", lambda image, file: save_image(image // 16, file)),
    ],
    ids=["10 bits", "thermal", "Hounsfield", "colour TIFF", "colour PNG", "dim 8 bits"],
)
def test_low_contrast_images_are_rescaled_equally_in_training_and_serving(
    reference, extension, write_image
):
    dataset = load_path(write_image_files("d", write_image, extension))
    assert_pixels_close(dataset, reference, 16)
    snapshot = dataset.snapshot
    assert np.array_equal(
        decode_to_pixels(Path(snapshot.ids[7]).read_bytes(), snapshot.preprocessing, ""),
        snapshot.images[7],
    )


def test_outlier_image_does_not_set_the_pixel_range():
    directory = write_image_files(
        "d", lambda image, file: save_image(image.astype("u2"), file), "png"
    )
    save_image(IMAGES[0].astype("u2") * 257, Path(directory, "bar/bright.png"))
    assert np.median(load_path(directory).snapshot.images.max((1, 2, 3))) > 120


def test_8_bit_preprocessing_rejects_a_low_contrast_16_bit_image():
    save_image(IMAGES[0].astype("u2") * 4, "dim.png")
    with pytest.raises(ValueError, match="not trained on such"):
        decode_to_pixels(
            Path("dim.png").read_bytes(), Preprocessing((1, 24, 24), {"8-bit": (0, 255)}), ""
        )


def test_extra_band_setting_selects_data_or_alpha(reference):
    def write_image(image, file):
        save_image(np.dstack([to_rgb(image), 0 * image]), file)

    directory = write_image_files("d", write_image, "tif")
    with pytest.raises(InputError, match=r"data\.extra_band=alpha or data\.extra_band=data"):
        load_path(directory)
    dataset = load_path(directory, extra_band="data")
    assert dataset.image_shape == (4, 24, 24)
    assert_pixels_close(dataset, reference)
    for path, settings in (
        (directory, {"extra_band": "alpha"}),
        (write_image_files("p", write_image, "png"), {}),
    ):
        with pytest.raises(InputError, match="60 of 60 images are blank"):
            load_path(path, **settings)
    opaque = write_image_files(
        "o",
        lambda image, file: save_image(np.dstack([to_rgb(image), 0 * image + 255]), file),
        "tif",
    )
    assert load_path(opaque).fingerprints == reference.fingerprints


def test_multiband_npz_and_tiff_give_the_same_dataset(reference):
    bands = IMAGES[..., None].repeat(13, 3)
    np.savez("last.npz", images=bands / 255, labels=CLASS_NAMES)
    np.savez_compressed("first.npz", images=bands.transpose(0, 3, 1, 2), labels=CLASS_NAMES)
    write_image_files(
        "d", lambda image, file: tifffile.imwrite(file, np.stack([image] * 13)), "tif"
    )
    datasets = [load_path(path, image_size=20) for path in ("last.npz", "first.npz", "d")]
    assert {(dataset.image_shape, str(dataset.fingerprints)) for dataset in datasets} == {
        ((13, 20, 20), str(datasets[0].fingerprints))
    }
    with pytest.raises(InputError, match="13 band"):
        load_path("d", channels=3)


def test_unlabeled_test_directory_is_skipped_with_a_note(reference):
    write_shapes("d/train", 60)
    save_image(IMAGES[0], "d/test/1.png")
    dataset = load_path("d")
    assert dataset.fingerprints == reference.fingerprints
    assert "capsnet predict" in dataset.snapshot.notes[0]


@pytest.mark.parametrize("corruption", ["pixels", "truncation", "metadata"])
def test_corrupt_snapshot_is_rebuilt(reference, home, corruption):
    expected = reference.snapshot.images.copy()
    (file,) = {path.resolve() for path in home.glob("cache/snapshots/*.bin")}
    content = file.read_bytes()
    corrupted_contents = {
        "pixels": bytes(500) + content[500:],
        "truncation": content[:500],
        "metadata": content[:-500] + bytes(500),
    }
    file.write_bytes(corrupted_contents[corruption])
    if corruption != "pixels":
        os.utime(file, (SEALED_MTIME, SEALED_MTIME))
    assert np.array_equal(load_path("clean").snapshot.images, expected)
