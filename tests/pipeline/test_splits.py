"""Split assignment with groups, copies and folds."""

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from harness import SHAPES, draw_shapes, save_image, start_capsnet, write_shapes, write_table
from PIL import Image

import pipeline
from pipeline import InputError
from pipeline.config.schema import Data
from pipeline.data.load import load_dataset, locate_manifest


def describe_path(path, *overrides):
    return pipeline.describe_data("folder", [f"data.path={path}", *overrides])


def get_splits_by(summary, get_key=lambda image: image.group):
    splits = defaultdict(set)
    for image in summary.images:
        splits[get_key(image)].add(image.split)
    return splits


def write_patient_table(column="patient_id", patient_count=30, get_split=None):
    rows = []
    for index, image in enumerate(draw_shapes(patient_count * 4)[0]):
        patient = index // 4
        label = "ab"[patient % 2]
        path = f"scans/{label}/p{patient}-{index}.png"
        save_image(image, path)
        split_cells = [get_split(index)] if get_split else []
        rows.append([path, label, f"P{patient}", *split_cells])
    return write_table("l.csv", ["path", "label", column, *(["split"] if get_split else [])], rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "column", ["patient_id", "Subject ID", "MRN", "lesion_id", "case", "Group"]
)
def test_detected_group_column_keeps_each_group_in_one_split(column):
    summary = describe_path(write_patient_table(column))
    assert len(get_splits_by(summary)) == 30
    assert all(len(splits) == 1 for splits in get_splits_by(summary).values())
    assert f"column {column}" in summary.notes[1]
    assert summary.groups == pytest.approx({"train": 20, "val": 4, "test": 6}, abs=1)
    assert not describe_path("l.csv", "data.group=none").groups


def test_groups_from_column_pattern_and_array_give_the_same_splits():
    expected = [
        image.split
        for image in describe_path(write_patient_table("mouse"), "data.group=mouse").images
    ]
    assert [i.split for i in describe_path("l.csv", r"data.group=(p\d+)-").images] == expected
    by_name = {
        Path(i.path).name: i.split for i in describe_path("scans", r"data.group=(p\d+)-").images
    }
    assert [by_name[f"p{n // 4}-{n}.png"] for n in range(120)] == expected
    patients = np.arange(120) // 4
    np.savez(
        "a.npz", x=draw_shapes(120)[0], y=patients % 2, Patient_ID=[f"P{n:03}" for n in patients]
    )
    assert [image.split for image in describe_path("a.npz").images] == expected
    for path, override, message in (
        ("l.csv", "data.group=mose", "Did you mean mouse"),
        ("scans", "data.group=patient_id", "regular expression on the path"),
        ("scans", "data.group=^.", r"fewer than 3 groups.*data\.group=none"),
    ):
        with pytest.raises(InputError, match=message):
            describe_path(path, override)


def test_group_id_spellings_are_normalized():
    write_patient_table()
    expected = [image.split for image in describe_path("scans", r"data.group=p(\d+)-").images]
    expected = dict(zip(sorted(Path("scans").absolute().glob("*/*")), expected, strict=True))
    files = [f"scans/{'ab'[n // 4 % 2]}/p{n // 4}-{n}.png" for n in range(120)]
    rows = [
        [file, file[6], ["{}", "{}.0", "{:03}", ""][n % 4].format(n // 4), n // 4]
        for n, file in enumerate(files)
    ]
    table = write_table("l.csv", ["path", "label", "patient_id", "lesion_id"], rows)
    assert {Path(image.path): image.split for image in describe_path(table).images} == expected
    for file in map(Path, files):
        file.rename(file.with_name(file.name.replace("p", "Patient_", 1)))
    assert sorted(image.split for image in describe_path("scans").images) == sorted(
        expected.values()
    )


def test_alternative_split_names_are_recognized():
    write_patient_table(get_split=lambda n: "Test" if n >= 100 else "train")
    Path("l.csv").write_text(Path("l.csv").read_text().replace("split", "fold"))
    write_shapes("d/seg_train")
    write_shapes("d/seg_test", 20, seed=1)
    assert describe_path("l.csv").totals["test"] == describe_path("d").totals["test"] == 20


def test_resized_copy_is_detected():
    for file in sorted(write_shapes("d/train").glob("*/*"))[::9]:
        save_image(
            np.asarray(Image.open(file).resize((50, 50))), f"d/test/{file.parent.name}/{file.name}"
        )
    write_shapes("d/test", 30, seed=1, start_index=100)
    assert describe_path("d").totals["left out"] == 10


def test_explicit_split_that_divides_a_group_excludes_and_reports_it():
    summary = describe_path(write_patient_table(get_split=lambda n: "test" if n >= 98 else "train"))
    assert get_splits_by(summary)["P24"] <= {"train", "val", "left out"}
    assert summary.totals["test"] == 20
    assert "2 test images are left out" in summary.notes[-2] and "'P24'" in summary.notes[-2]
    with pytest.raises(InputError, match=r"No test image is left.*divides their groups.*'P0'"):
        describe_path(write_patient_table(get_split=lambda n: "train" if n % 4 else "test"))


@pytest.mark.parametrize("template", ["{}", "P{:04}", "site-b/{}0"])
def test_numbered_groups_are_held_out_in_nearly_exact_fractions(template):
    groups = np.arange(100).repeat(2)
    names = [template.format(index) for index in groups]
    np.savez("a.npz", images=draw_shapes(200)[0], labels=groups % 2, groups=names)
    assert describe_path("a.npz").groups == pytest.approx(
        {"train": 68, "val": 12, "test": 20}, abs=3
    )


def test_a_rare_class_in_mixed_groups_is_in_each_split():
    groups = np.arange(40).repeat(3)
    labels = np.where(np.isin(np.arange(120), [0, 31, 62]), 2, groups % 2)
    np.savez("a.npz", images=draw_shapes(120)[0], labels=labels, groups=groups)
    assert [counts["2"] for counts in describe_path("a.npz").counts.values()] == [1, 1, 1]


@pytest.mark.parametrize("group", ["auto", "none"])
def test_validation_folds_partition_the_non_test_images(group):
    path = write_patient_table()
    folds = [
        load_dataset(Data(name="folder", path=str(path), group=group, fold=f"{fold_number}/4"))
        for fold_number in (1, 2, 3, 4)
    ]
    snapshot, test = folds[0].snapshot, folds[0].test
    assert sorted(np.concatenate([test, *(fold.val for fold in folds)])) == list(range(120))
    for fold in folds:
        assert snapshot.count_images_per_class(fold.val).min() >= 4 and set(fold.test) == set(test)
        assert not set(snapshot.unit_ids[fold.val]) & set(snapshot.unit_ids[fold.train])


@pytest.mark.slow
@pytest.mark.parametrize(("extension", "side"), [("png", 24), ("jpg", 700)])
def test_splits_are_independent_of_preprocessing(extension, side):
    directory = write_shapes("d", 45, extension=extension)
    for file in directory.glob("*/*"):
        Image.open(file).resize((side, side)).save(file)
    variants = (
        ["data.image_size=16"],
        ["data.image_size=96", "data.channels=3"],
        ["data.pixel_range=[9,99]"],
    )
    expected = describe_path(directory).images
    assert all(describe_path(directory, *overrides).images == expected for overrides in variants)
    sizes = [load_dataset(Data(image_size=size)).fingerprints for size in (20, 28)]
    assert sizes[0] == sizes[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "options"),
    [("png", {}), ("bmp", {}), ("tif", {}), ("jpg", {"quality": 95}), ("jpg", {}), ("webp", {})],
)
def test_copies_of_training_images_are_excluded_from_an_explicit_test_set(extension, options):
    write_shapes("d/train", 150)
    write_shapes("d/test", 120, seed=1, extension=extension)
    for index, image in enumerate(draw_shapes(150)[0][:30]):
        save_image(image, f"d/test/{SHAPES[index % 3]}/copy{index}.{extension}", **options)
    summary = describe_path("d")
    assert {"copy" in Path(i.path).name for i in summary.images if i.split == "left out"} == {True}
    assert (summary.totals["test"], summary.totals["left out"]) == (120, 30)
    assert any("30 test images are left out as copies" in note for note in summary.notes)


def test_similar_frames_are_not_detected_as_copies():
    rng = np.random.RandomState(0)
    scene = draw_shapes(1)[0][0].repeat(4, 0).repeat(4, 1) // 2
    for index in range(60):
        save_image(
            scene + rng.randint(30, size=scene.shape).astype("u1"),
            f"d/{index % 2}/{index}.jpg",
        )
    assert describe_path("d").notes[-1] == "No image has a copy"


def test_copies_with_different_labels_are_reported_and_share_a_split():
    directory = write_shapes("d")
    for file in sorted(directory.glob("bar/*"))[:20]:
        shutil.copy(file, directory / "box")
    summary = describe_path(directory)
    assert all(
        len(splits) == 1 for splits in get_splits_by(summary, lambda i: Path(i.path).name).values()
    )
    assert any("Copies whose labels differ: 20" in note for note in summary.notes)


def test_excluded_copy_with_another_label_is_no_label_change():
    images, labels = draw_shapes(90)
    test_labels = np.roll(labels[60:], 1)  # the first two test images are in training too
    np.savez(
        "m.npz",
        **{"train_images": images[:62], "train_labels": labels[:62]},
        **{"test_images": images[60:], "test_labels": test_labels},
    )
    data = Data(name="folder", path="m.npz", official_split=True)
    dataset = load_dataset(data)
    assert len(dataset.train) + len(dataset.val) == 60 and test_labels[0] != labels[60]
    assert not locate_manifest(dataset.manifest, data).notes


def test_official_test_set_is_preserved_and_its_copies_are_excluded_from_training():
    images, labels = draw_shapes(90)
    rows = {"train": slice(62), "val": slice(75, 90), "test": slice(60, 75)}
    arrays = {
        f"{split}_{name}": array[split_rows]
        for split, split_rows in rows.items()
        for name, array in (("images", images), ("labels", labels))
    }
    np.savez("m.npz", **arrays)
    assert describe_path("m.npz").totals == {"train": 60, "val": 15, "test": 15, "left out": 2}


@pytest.mark.slow
def test_data_command_prints_table_json_and_csv(home):
    path = write_patient_table()
    output = start_capsnet("data", f"data.path={path}").wait_for_exit().out
    counts = " ".join(map(str, describe_path(path).groups.values()))
    assert f"groups {counts}" in " ".join(output.split()) and "24×24" in output
    rows = start_capsnet("data", "folder", f"data.path={path}", "--json").wait_for_exit().json
    assert rows[0].keys() == {"path", "label", "split", "group"} and len(rows) == 120
    lines = (
        start_capsnet("data", "folder", f"data.path={path}", "--csv")
        .wait_for_exit()
        .out.splitlines()
    )
    assert lines[:2] == ["path,label,split,group", ",".join(rows[0].values())]
    assert [entry.name for entry in home.iterdir()] == ["cache"]
