"""A user's `torch.utils.data.Dataset` as a data source."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    ROOT,
    SHAPES,
    TINY_OVERRIDES,
    draw_shapes,
    extract_code_blocks,
    load_latest_journal,
    start_capsnet,
    write_shapes,
)
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset

import pipeline
from capsnet.parts import USER_PARTS, part
from pipeline.commands.stored_splits import load_stored_datasets
from pipeline.config.load import load_config
from pipeline.config.schema import Data
from pipeline.data.load import load_dataset, load_snapshot
from pipeline.errors import InputError

EXAMPLE = ROOT / "docs/examples/my_dataset.py"
IMAGES, LABELS = draw_shapes(45)


class Items(torch.utils.data.Dataset):
    classes = SHAPES

    def __init__(self, transform=np.asarray, labels=LABELS):
        self.transform, self.labels = transform, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(IMAGES[index]), self.labels[index]


class Stream(IterableDataset):
    def __iter__(self):
        for image, label in zip(IMAGES, LABELS, strict=True):
            yield Image.fromarray(image).convert("RGB" if label else "P"), SHAPES[label]


@pytest.fixture
def register_dataset():
    """Return a function that registers a dataset, and returns the settings that select it."""

    def register(dataset, **settings):
        part("dataset", "local")(lambda: dataset)
        return Data(name="local", **settings)

    yield register
    USER_PARTS.pop(("dataset", "local"), None)


@pytest.mark.parametrize(
    "dataset",
    [
        Items(),
        Items(lambda image: torch.tensor(image)[None] / 255, torch.tensor(LABELS)),
        Items(lambda image: np.dstack([image] * 3), np.eye(3)[LABELS]),
        Subset(Items(Image.fromarray), range(44, -1, -1)),
        Stream(),
    ],
    ids=["arrays", "tensors", "one_hot", "subset", "iterable"],
)
def test_splits_equal_those_of_a_directory(register_dataset, dataset):
    expected = load_dataset(Data(name="folder", path=str(write_shapes("images", 45))))
    actual = load_dataset(register_dataset(dataset))
    assert actual.fingerprints == expected.fingerprints
    assert np.array_equal(
        actual.snapshot.images[actual.val], expected.snapshot.images[expected.val]
    )


def test_given_splits_groups_and_multi_hot_labels(register_dataset):
    items = [
        {"image": IMAGES[i], "label": torch.tensor([1, i % 2]), "patient_id": i // 2}
        for i in range(4)
    ]
    snapshot = load_snapshot(register_dataset({"train": items[:2], "test": items[2:]}))
    assert snapshot.source_splits.tolist() == [0, 0, 2, 2]
    assert snapshot.groups.tolist() == ["0", "0", "1", "1"]
    assert snapshot.labels.tolist() == [[True, False], [True, True]] * 2


def test_snapshot_is_reused_only_while_the_items_are_unchanged(register_dataset, home):
    items = [(IMAGES[i], i % 2) for i in range(20)]
    data = register_dataset(items)
    digests = load_snapshot(data).digests
    inodes = {path.stat().st_ino for path in home.rglob("*.bin")}
    load_snapshot(data)
    assert inodes == {path.stat().st_ino for path in home.rglob("*.bin")}
    items[18] = IMAGES[30], 0
    assert np.flatnonzero(load_snapshot(data).digests != digests).tolist() == [18]
    items[18] = IMAGES[30], 1
    assert load_snapshot(data).labels[18] == 1
    items.append((IMAGES[31], 0))
    assert len(load_snapshot(data).ids) == 21


def add_noise_to_last_image(image):
    return image + torch.rand(24, 24).lt(0.5).numpy() if (image == IMAGES[-1]).all() else image


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Items(lambda image: torch.rand(1, 24, 24)), r"local\[0\] differs.*random transforms"),
        (Items(add_noise_to_last_image), r"local\[44\] differs"),
        (Items(lambda image: image / 127.5 - 1), "Remove any normalization"),
        (Items(lambda image: image[None, None]), "2-D"),
        (Items(lambda image: 1 / 0), r"(?s)local\[0\] failed.*ZeroDivisionError"),
        (Items(labels=[0, 3]), "4 different class names"),
        (Items(labels=[0, "box"]), r"local\[1\] has the label box"),
        (Items(labels=[0.5, 1]), "non-negative integers"),
        (Items(labels=[]), "no items"),
        ([(IMAGES[0], 0, 0)], r"must be \(image, label\)"),
        (DataLoader(Items()), "not a DataLoader"),
        ({"holdout": Items()}, "only train, val and test"),
    ],
)
def test_invalid_datasets_are_rejected(register_dataset, dataset, message):
    with pytest.raises(InputError, match=message):
        load_snapshot(register_dataset(dataset))


def test_pixel_range_admits_raw_floats(register_dataset):
    data = register_dataset(Items(lambda image: image / 127.5 - 1), pixel_range=(-1, 1))
    assert np.array_equal(load_snapshot(data).images[:, 0], IMAGES)


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [("mnist", "root", "built-in dataset"), ("scans", "path", "data.path is a built-in")],
)
def test_names_of_builtin_datasets_and_settings_are_rejected(name, setting, message):
    source = f"from capsnet import part\n@part('dataset', '{name}')\ndef load(*, {setting}=''): ..."
    Path("clash.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_config("digits", ["plugins=[clash.py]"])
    del USER_PARTS["dataset", name]


@pytest.mark.slow
def test_documented_dataset_trains_resumes_evaluates_and_registers(store, in_process):
    assert EXAMPLE.read_text() in extract_code_blocks(ROOT / "docs/plugins.md", "python")
    write_shapes("scans", 60)
    settings = [*TINY_OVERRIDES, "train.epochs=1", "data.name=mine", "data.root=scans"]
    run_id = pipeline.train("folder", settings, plugins=[EXAMPLE]).run_id
    assert store.get_run(run_id).data.params["data.root"] == str(Path("scans").resolve())
    assert "--plugin" in start_capsnet("evaluate", run_id).wait_for_exit(2).err

    write_shapes("scans", 9, seed=1, start_index=60)
    journal = load_latest_journal()
    (dataset,) = load_stored_datasets(journal, (), [journal.header.config.data.source]).values()
    assert len(dataset.snapshot.ids) == 69 and sum(map(len, dataset.splits.values())) == 60
    assert len(pipeline.evaluate(run_id, plugins=[EXAMPLE]).images) == len(dataset.test)
    write_shapes("new", 3, seed=2)
    new_data = ["data.name=mine", "data.root=new"]
    assert len(pipeline.evaluate(run_id, new_data, plugins=[EXAMPLE]).images) == 3

    pipeline.register(run_id, name="scans", plugins=[EXAMPLE])
    shutil.rmtree("scans")
    assert "0.png" in start_capsnet("predict", "models:/scans/1", "new").wait_for_exit().out
