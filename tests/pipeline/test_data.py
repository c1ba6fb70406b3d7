"""Built-in datasets, augmentation, batches and the snapshot cache."""

import os
import pickle

import numpy as np
import pytest
import torch
from harness import load_digit_images, write_idx
from scipy.io import savemat
from torchvision import datasets

from pipeline.config.schema import Augment, Data
from pipeline.data.augment import (
    draw_cutouts,
    draw_patches,
    draw_warps,
    erase_patches,
    shift_within_margins,
    warp_images,
)
from pipeline.data.batches import Batches, DeviceData
from pipeline.data.load import load_dataset

CPU = torch.device("cpu")


def test_splits_are_disjoint_and_stratified_with_a_fixed_test_set():
    dataset = load_dataset(Data())
    assert dataset.image_shape == (1, 28, 28) and dataset.snapshot.classes == list("0123456789")
    assert sorted(np.concatenate([dataset.train, dataset.val, dataset.test])) == list(range(1797))
    assert set(dataset.snapshot.count_images_per_class(dataset.val)) <= {14, 15}
    assert set(dataset.snapshot.count_images_per_class(dataset.train[:100])) <= {9, 10, 11}
    resplit = load_dataset(Data(split_seed=1, validation=0.3))
    assert set(resplit.test) == set(dataset.test)
    assert resplit.fingerprints["val"] != dataset.fingerprints["val"]
    assert resplit.fingerprints["test"] == dataset.fingerprints["test"]


def test_default_split_fingerprints_are_stable():
    """Registered models and journals compare these fingerprints."""
    assert load_dataset(Data()).fingerprints == {
        "train": "7811a834921853c1",
        "val": "bc6680b46586f868",
        "test": "bb556ac00e56a783",
    }


@pytest.mark.parametrize(
    ("name", "directory", "first_class"),
    [
        ("mnist", "MNIST", "0"),
        ("fashion-mnist", "FashionMNIST", "T-shirt/top"),
        ("kmnist", "KMNIST", "o"),
    ],
)
def test_idx_datasets_load(tmp_path, name, directory, first_class):
    write_idx(tmp_path / "downloads" / directory / "raw")
    dataset = load_dataset(Data(name=name))
    assert dataset.snapshot.classes[0] == first_class
    assert sorted(dataset.test) == list(range(300, 400))
    assert np.array_equal(dataset.snapshot.images[:, 0], load_digit_images()[0][:400])


def test_cifar_and_svhn_load(tmp_path, monkeypatch):
    """The files are small but have the real formats, so only the checksums are stubbed."""
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.SVHN, "download", lambda _: None)
    images = np.random.RandomState(0).randint(256, size=(40, 3, 32, 32), dtype=np.uint8)
    labels = np.arange(40) % 10
    directory = tmp_path / "downloads" / "cifar-10-batches-py"
    directory.mkdir(parents=True)
    batch = {"data": images.reshape(40, -1), "labels": labels, "label_names": list("abcdefghij")}
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta"]:
        (directory / name).write_bytes(pickle.dumps(batch))
    directory = directory.with_name("cifar-100-python")
    directory.mkdir()
    batch = {"data": batch["data"], "fine_labels": labels, "coarse_labels": labels // 5}
    for name in "train", "test", "meta":
        (directory / name).write_bytes(pickle.dumps(batch | {"fine_label_names": [*"abcdefghij"]}))
    for split in "train", "test":
        arrays = {"X": images.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
        savemat(directory.parent / f"{split}_32x32.mat", arrays)
    for name in "cifar10", "cifar100", "svhn":
        snapshot = load_dataset(Data(name=name)).snapshot
        assert np.array_equal(snapshot.images[:40], images)
        assert np.array_equal(snapshot.labels[:40], labels)


def test_warp_displacements_match_the_augment_settings():
    image = torch.zeros(500, 1, 21, 41)
    generator = torch.Generator().manual_seed(0)
    image[:, :, 10, 25] = 1

    def compute_pixel_offsets(**settings):
        """Return the y and x of the warped bright pixel, relative to the image centre."""
        warped = warp_images(image, draw_warps(500, Augment(**settings), (21, 41), generator))[:, 0]
        total = warped.sum((1, 2))
        y, x = warped.sum(2) @ torch.arange(21.0), warped.sum(1) @ torch.arange(41.0)
        return y / total - 10, x / total - 20

    y, x = compute_pixel_offsets(shift=0.1)
    assert 2 < y.abs().max() < 2.11 and 4 < (x - 5).abs().max() < 4.11
    assert torch.hypot(*compute_pixel_offsets(shift=0, rotate=180)).sub(5).abs().max() < 0.2
    assert set(compute_pixel_offsets(shift=0, flip=True)[1].round().tolist()) == {-5, 5}
    y, x = compute_pixel_offsets(shift=0.1, whole_pixels=True)
    assert set(y.round(decimals=3).tolist()) == set(range(-2, 3))
    assert set(x.round(decimals=3).tolist()) == set(range(1, 10))
    y, x = compute_pixel_offsets(shift=0, stretch=0.4)
    assert y.abs().max() < 1e-3 and 1.8 < (x - 5).abs().max() < 2.2
    y, x = compute_pixel_offsets(shift=0, squeeze=0.4)
    assert y.abs().max() < 1e-3 and 2.9 < x.min() < 3.1 and 4.9 < x.max() < 5.1
    image[:] = image.roll((4, -5), (2, 3))
    y, x = compute_pixel_offsets(shift=0, shear=45)
    assert (y - 4).abs().max() < 1e-3 and 3.8 < x.abs().max() < 4.01


def test_erase_fills_one_rectangle_in_a_fraction_of_images():
    settings = Augment(erase=0.25, erase_size=0.5)
    patches = draw_patches(2000, settings, torch.Generator().manual_seed(0))
    is_erased = erase_patches(torch.full((2000, 3, 20, 40), 2.0), patches) != 2
    heights, widths = is_erased[:, 0].any(2).sum(1), is_erased[:, 0].any(1).sum(1)
    assert is_erased.sum((1, 2, 3)).equal(3 * heights * widths)
    assert (heights.max(), widths.max()) == (10, 20)
    assert (heights > 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_normal_rotation_has_a_third_of_its_limit_as_std_in_a_fraction_of_images():
    settings = Augment(rotate=30, rotate_probability=0.25, distribution="normal")
    warps = draw_warps(20_000, settings, (28, 28), torch.Generator().manual_seed(0))
    angles = warps[:, 1, 0].asin().rad2deg()
    assert (angles != 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert angles[angles != 0].std().item() == pytest.approx(10, abs=0.3)
    assert angles.abs().max().item() == pytest.approx(30)


@pytest.mark.parametrize("background", [0.0, 1.0])
def test_margin_shift_reaches_each_border_and_keeps_the_object(background):
    image = torch.full((2, 10, 14), background)
    image[1, 2:7, 5:13] = torch.linspace(0.1, 0.9, 40).view(5, 8)
    fractions = torch.cartesian_prod(*[torch.linspace(-1, 1, 21)] * 2)
    shifted = shift_within_margins(image.expand(len(fractions), -1, -1, -1), fractions)
    shifts = [(y, x) for y in range(-2, 4) for x in range(-5, 2)]
    expected = torch.stack([image.roll(shift, (1, 2)) for shift in shifts])
    assert shifted.unique(dim=0).equal(expected.unique(dim=0))
    assert shifted[0].equal(expected[0]) and shifted[len(fractions) // 2].equal(image)
    for images in torch.zeros(4, 1, 6, 6), torch.arange(144.0).view(4, 1, 6, 6):  # no margins
        assert shift_within_margins(images, torch.ones(4, 2)).equal(images)


def test_cutout_blackens_one_patch_of_a_fixed_size_away_from_the_border():
    cutouts = draw_cutouts(500, Augment(cutout=0.14), (28, 50), torch.Generator().manual_seed(0))
    is_black = erase_patches(torch.ones(500, 1, 28, 50), cutouts)[:, 0] == 0
    assert (is_black.sum((1, 2)) == 4 * 7).all()
    assert is_black.any((0, 2)).nonzero().flatten().tolist() == list(range(4, 24))
    assert is_black.any((0, 1)).nonzero().flatten().tolist() == list(range(7, 43))


def test_placed_and_affine_mnist_preserve_digits_and_labels(tmp_path):
    write_idx(tmp_path / "downloads/MNIST/raw")
    names = "mnist", "placed-mnist", "affine-mnist"
    mnist, placed, warped = (load_dataset(Data(name=name)).snapshot for name in names)
    offsets = set()
    for digit, canvas in zip(mnist.images[:, 0], placed.images[:, 0], strict=True):
        crops = np.lib.stride_tricks.sliding_window_view(canvas, (28, 28))
        offsets.update(map(tuple, np.argwhere((crops == digit).all((2, 3)))))
        assert canvas.sum() == digit.sum()
    assert {y for y, _ in offsets} == {x for _, x in offsets} == set(range(13))
    intensity_ratios = warped.images.sum((1, 2, 3)) / mnist.images.sum((1, 2, 3))
    assert 0.62 < intensity_ratios.min() < 0.8  # 0.8²
    assert 1.2 < intensity_ratios.max() < 1.46  # 1.2²
    assert (warped.source_splits == mnist.source_splits).all()
    assert (warped.labels == mnist.labels).all()


@pytest.mark.parametrize("name", ["mnist", "multimnist"])
def test_rank_shards_partition_each_global_batch(tmp_path, name):
    write_idx(tmp_path / "downloads/MNIST/raw")
    dataset = load_dataset(Data(name=name))

    def list_batches(rank, world_size, epoch=0, block_size=0):
        data = DeviceData(dataset, CPU)
        data.block_size = block_size
        augment = Augment(shear=10, erase=0.5, squeeze=0.2, margin_shift=1, cutout=0.14)
        rows = dataset.train[:21]
        return list(Batches(data, rows, 10, rank, world_size, 3, augment, lambda: epoch))

    batches_by_rank = [list_batches(rank, 3) for rank in range(3)]
    for global_batch, *shards in zip(list_batches(0, 1), *batches_by_rank, strict=True):
        images = torch.cat([shard.images[shard.loss_weights > 0] for shard in shards])
        assert images.equal(global_batch.images)
        assert sum(shard.loss_weights.sum() for shard in shards).item() == pytest.approx(3)
    assert not list_batches(0, 1, 1)[0].images.equal(list_batches(0, 1)[0].images)
    for rank, world_size in (0, 1), (1, 3):  # gathered in blocks, as on a GPU
        actual = list_batches(rank, world_size, block_size=14)
        torch.testing.assert_close(actual, list_batches(rank, world_size))


def test_multimnist_overlays_two_shifted_images_of_different_classes(tmp_path):
    write_idx(tmp_path / "downloads/MNIST/raw")
    dataset = load_dataset(Data(name="multimnist"))
    data = DeviceData(dataset, CPU)
    batch = Batches(data, dataset.test, 100).get_first_examples(100)
    assert batch.images.shape == (100, 1, 36, 36) and (batch.labels.sum(1) == 2).all()
    assert batch.images.equal(batch.objects.sum(1).clamp(max=1))
    assert batch.images.equal(
        next(iter(Batches(data, dataset.test, 100, get_epoch=lambda: 5))).images
    )
    labels_by_pixels = {
        data.views[0][row].numpy().tobytes(): data.labels[row] for row in dataset.test
    }
    offsets = set()
    for objects, multi_hot in zip(batch.objects.mul(255).round().byte(), batch.labels, strict=True):
        for canvas, label in zip(objects, multi_hot.nonzero(), strict=True):
            crops = {(y, x): canvas[:, y : y + 28, x : x + 28] for y in range(9) for x in range(9)}
            matches = [
                offset
                for offset, crop in crops.items()
                if labels_by_pixels.get(crop.numpy().tobytes()) == label
            ]
            assert matches
            offsets.update(matches)
    assert {y for y, _ in offsets} == set(range(9))


def test_snapshot_cache_is_reused_until_a_file_changes(tmp_path, home):
    raw_directory = tmp_path / "downloads/MNIST/raw"
    write_idx(raw_directory)
    original = load_dataset(Data(name="mnist"))
    (snapshot_path,) = {path.resolve() for path in home.glob("cache/snapshots/*.bin")}
    ctime_ns = snapshot_path.stat().st_ctime_ns
    assert load_dataset(Data(name="mnist")).fingerprints == original.fingerprints
    assert snapshot_path.stat().st_ctime_ns == ctime_ns
    assert not original.snapshot.images.flags.writeable
    file = raw_directory / "t10k-images-idx3-ubyte"
    original_stat = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\x07")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_dataset(Data(name="mnist")).fingerprints["test"] != original.fingerprints["test"]
