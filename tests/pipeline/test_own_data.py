"""Loading a user's directories, CSV files and npz files, and the errors for invalid ones."""

import io
import shutil
import unicodedata

import numpy as np
import pytest
from harness import load_digit_images, write_digits
from PIL import Image

from capsnet.serving.images import Preprocessing, decode_to_pixels
from pipeline import InputError
from pipeline.config.schema import Data
from pipeline.data import decoding
from pipeline.data.load import load_dataset

CLASS_NAMES = ("café", "NA", "犬 1")


def load_path(path, **settings):
    return load_dataset(Data(name="folder", path=str(path), **settings))


def decode_file(file, shape):
    return decode_to_pixels(file.read_bytes(), Preprocessing(shape), "")


@pytest.fixture
def reference(tmp_path):
    """A directory of 8-bit PNG files in class directories."""
    return write_digits(tmp_path / "clean", CLASS_NAMES)


def list_table_rows(reference):
    return [
        (f"clean/{file.parent.name}/{file.name}", file.parent.name)
        for file in sorted(reference.glob("*/*"))
    ]


def save_with_exif_rotation(image, file):
    exif = Image.Exif()
    exif[274] = 6
    image.rotate(90).save(file, "png", exif=exif)


def save_as_alpha_mask(image, file):
    black = Image.new("L", image.size)
    Image.merge("LA", [black, image.point(lambda value: 255 - value)]).save(file, "png")


IMAGE_WRITERS = [
    ("PNG", lambda image, file: image.convert("RGB").save(file)),
    ("png", lambda image, file: image.convert("RGBA").save(file)),
    ("gif", lambda image, file: image.convert("P").save(file)),
    ("TIF", lambda image, file: image.convert("CMYK").save(file)),
    ("png", lambda image, file: Image.fromarray(np.asarray(image, np.uint16) * 257).save(file)),
    ("bmp", lambda image, file: image.save(file)),
    ("jpg", save_with_exif_rotation),
    ("png", save_as_alpha_mask),
]


def test_mixed_formats_and_junk_files_match_the_reference_dataset(reference, tmp_path, capsys):
    mixed_directory = tmp_path / "my images"
    for index, file in enumerate(sorted(reference.glob("*/*"))):
        suffix, write_image = IMAGE_WRITERS[index % len(IMAGE_WRITERS)]
        class_name = unicodedata.normalize("NFD", file.parent.name)
        directory = mixed_directory / class_name / ("more" * (index % 2))
        directory.mkdir(parents=True, exist_ok=True)
        write_image(Image.open(file), directory / f"фото {99 - index}.{suffix}")
    for junk in (
        ".DS_Store",
        "NA/Thumbs.db",
        "NA/._1.png",
        ".git/x/1.png",
        "__MACOSX/NA/1.png",
        "NA/a.txt",
    ):
        (mixed_directory / junk).parent.mkdir(parents=True, exist_ok=True)
        (mixed_directory / junk).write_text("junk")
    dataset = load_path(mixed_directory)
    assert dataset.fingerprints == load_path(reference).fingerprints
    assert dataset.image_shape == (1, 28, 28) and dataset.snapshot.classes == ["NA", "café", "犬 1"]
    assert "a.txt" in capsys.readouterr().err


@pytest.mark.slow
def test_large_photos_are_resized_to_the_default_area(reference, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_FILES_FOR_PROCESSES", 10)
    for index, file in enumerate(reference.glob("*/*")):
        photo = Image.open(file).convert("RGB").resize((800 + index, 600))
        photo.paste("red", (0, 0, 99, 99))
        photo.save(file, "jpeg")
    dataset = load_path(reference)
    assert dataset.image_shape == (3, 27, 37)
    assert np.array_equal(
        dataset.snapshot.images[0], decode_file(reference / "NA/0.png", (3, 27, 37))
    )


def test_gray_images_in_a_lossy_color_format_have_one_channel(reference):
    for file in reference.glob("*/*"):
        Image.open(file).resize((40, 40)).save(file, "webp")
    snapshot = load_path(reference, image_size=28).snapshot
    assert np.array_equal(snapshot.images[0], decode_file(reference / "NA/0.png", (1, 28, 28)))


def test_explicit_splits_are_preserved_and_a_class_may_be_named_train(tmp_path):
    write_digits(tmp_path / "d/Train", images_per_class=10)
    write_digits(tmp_path / "d/valid", images_per_class=3, offset=10)
    write_digits(tmp_path / "d/test", ("a", "b"), images_per_class=2, offset=20)
    dataset = load_path(tmp_path / "d")
    assert list(map(len, (dataset.train, dataset.val, dataset.test))) == [30, 9, 4]
    vehicles = write_digits(tmp_path / "v", ("car", "train"))
    assert load_path(vehicles).snapshot.classes == ["car", "train"]


def test_copies_of_an_image_stay_in_one_split(reference):
    for file in list(reference.glob("*/*")):
        for copy in "xy":
            shutil.copy(file, file.with_stem(file.stem + copy))
    dataset = load_path(reference)
    assert sum(len(set(dataset.snapshot.digests[rows])) for rows in dataset.splits.values()) == 36


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:90])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: truncate_file(root / "NA/3.png"), "NA/3.png cannot be read"),
        (lambda root: (root / "NA/x.heic").write_text("?"), "x.heic is not an image"),
        (lambda root: (root / "NA/x.png").symlink_to("gone"), "Cannot read .*x.png"),
        (lambda root: (root / "empty").mkdir(), "empty has no images"),
        (lambda root: write_digits(root, ("rare",), images_per_class=2), "'rare' has fewer than 3"),
        (lambda root: write_digits(root, ("na",)), "differ only in case"),
        (lambda root: shutil.copy(root / "NA/1.png", root), "outside any class directory: '1.png'"),
        (lambda root: write_digits(root / "train"), "either class directories"),
        (lambda root: (root / "NA/loop").symlink_to(root / "NA"), "link to a directory"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_invalid_directory_error_names_the_cause(reference, corrupt, message):
    corrupt(reference)
    with pytest.raises(InputError, match=message):
        load_path(reference)


def test_class_only_in_the_test_split_is_rejected(tmp_path):
    write_digits(tmp_path / "d/train", ("a", "b"))
    write_digits(tmp_path / "d/test", ("a", "b", "new"))
    with pytest.raises(InputError, match="no training image of class 'new'"):
        load_path(tmp_path / "d")


@pytest.mark.parametrize(
    ("header", "row_template", "footer"),
    [
        ("path,label\n", "{},{}\n", ""),
        ("\ufeffsep=;\r\nFile Name;Class\r\n", "{};{}\r\n", ";\r\n\r\n"),
        ("My images,,\n\nid, Label , image_path,\n", '7, "{1}", {0} ,\n', ",,\n"),
        ("filename\tcategory\r", "{}\t{}\r", ""),
        ("", "{},{}\n", ""),
    ],
)
def test_spreadsheet_csv_dialects_match_the_reference_dataset(
    reference, tmp_path, header, row_template, footer
):
    lines = [
        row_template.format(path.replace("/", "\\"), label)
        for path, label in list_table_rows(reference)[::-1]
    ]
    (tmp_path / "l.CSV").write_bytes((header + "".join(lines) + footer).encode())
    assert load_path(tmp_path / "l.CSV").fingerprints == load_path(reference).fingerprints


def test_multi_label_rows_columns_and_cells_are_equivalent(reference, tmp_path):
    datasets = []
    for header, two_label_template in [
        ("path,label", "{0},{1}\n{0},odd"),
        ("path,label1,label2", "{0},{1},odd"),
        ("path,labels", "{0},odd;{1}"),
        ("path,labels", '{0},"{1}, odd"'),
    ]:
        templates = "{},{}", two_label_template
        rows = enumerate(list_table_rows(reference))
        lines = [templates[index % 2].format(*row) for index, row in rows]
        (tmp_path / "l.csv").write_text("\n".join([header, *lines]))
        datasets.append(load_path(tmp_path / "l.csv"))
    assert all(dataset.fingerprints == datasets[0].fingerprints for dataset in datasets)
    assert datasets[0].labels_per_image is None and datasets[0].snapshot.labels.sum() == 54


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n\nclean/NA/99.png,a", "line 3: there is no file"),
        ("path,label\nclean/NA/1.png,", "line 2: .* has no label"),
        ("path,label\nclean/NA/1.png,a,b", "line 2 has more cells"),
        ("path,label,split\nclean/NA/1.png,a,tset", "Did you mean test"),
        ("path,label,split\nclean/NA/1.png,a,test\nclean/NA/1.png,b,train", "two splits"),
        ('path,label\nclean/NA/1.png,"a, b"\nclean/NA/2.png,"a, c"', "label_separator"),
        ("path,label,class\nclean/NA/1.png,a,b", "several columns"),
        ("a,b\n1,2", "needs a header"),
        ("path,label\n", "lists no images"),
        ("path,label\nx.png,caf\xe9", "not UTF-8"),
    ],
)
def test_invalid_csv_error_names_the_cause(reference, tmp_path, text, message):
    (tmp_path / "l.csv").write_text(text, "latin-1")
    with pytest.raises(InputError, match=message):
        load_path(tmp_path / "l.csv")


def test_npz_layouts_are_equivalent_and_preserve_splits(tmp_path):
    images, labels = (array[:200] for array in load_digit_images())
    np.savez("a.npz", images=images, labels=labels)
    np.savez("b.npz", x=images[:, None] / 255, y=np.eye(10)[labels])
    np.savez("c.npz", images=images[..., None].repeat(3, 3), labels=labels.astype(str))
    assert len({str(load_path(f"{name}.npz").fingerprints) for name in "abc"}) == 1
    splits = {"train": slice(150), "val": slice(150, 170), "test": slice(170, 200)}
    medmnist = {f"{split}_images": images[rows] for split, rows in splits.items()}
    medmnist |= {f"{split}_labels": labels[rows, None] for split, rows in splits.items()}
    np.savez("m.npz", **medmnist)
    assert sorted(load_path("m.npz").val) == list(range(150, 170))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pixels": np.zeros(3)}, "has 'pixels'"),
        ({"x": np.zeros((3, 28, 28)), "y": np.zeros(2)}, "same length"),
        ({"x": np.full((3, 28, 28), -1.0), "y": np.arange(3)}, "3 of 3 images are blank"),
        ({"x": np.full((3, 28, 28), np.nan), "y": np.arange(3)}, "NaN"),
        ({"x": np.zeros((3, 28, 28)), "y": np.array([0.5, 1, 2])}, "non-negative integers"),
        ({"x": np.zeros((3, 28, 28)), "y": np.array([{}] * 3)}, "pickle"),
    ],
)
def test_invalid_npz_error_names_the_cause(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_path("bad.npz")


def test_decompression_bomb_is_rejected():
    file = io.BytesIO()
    Image.new("1", (15_000, 15_000)).save(file, "png")
    with pytest.raises(ValueError, match="exceeds limit"):
        decode_to_pixels(file.getvalue(), Preprocessing((1, 28, 28)), "big.png")
