"""Have release 0.5.0 write the store that test_released.py opens.

    git worktree add /tmp/capsnet-0.5.0 9d8b2f4
    PYTHONPATH=/tmp/capsnet-0.5.0 python tests/pipeline/released/make_store_0_5_0.py

`expected.json` in the archive holds what that release computed from the store: test images,
scores, labels, and the losses of the interrupted sweep after a resume.
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits

import pipeline
from pipeline.journal.store import Journal, find

ROOT = Path("/tmp/capsnet-store")
COMMON = ["train.precision=fp32", "train.cpus_per_worker=1", "pictures=false", "train.batch_size=8"]
COMMON += ["model.primary_types=1", "model.primary_dim=4", "model.class_dim=4"]
TINY = [*COMMON, "model.conv_channels=4", "model.decoder_hidden=[2]", "data.image_size=12"]
IMAGES, TABLE = f"data.path={ROOT}/images", f"data.path={ROOT}/scans/labels.csv"


def write_images():
    """Write a directory of three classes, and a table of two classes with 20 patients."""
    digits, rows = load_digits(), ["path,label,patient_id"]
    (ROOT / "scans").mkdir(parents=True)
    for digit, name in enumerate(["zero", "one", "two"]):
        (ROOT / "images" / name).mkdir(parents=True)
        for index, pixels in enumerate(digits.images[digits.target == digit][:20]):
            Image.fromarray(np.uint8(pixels * 15)).save(ROOT / "images" / name / f"{index}.png")
    for digit, name in (3, "benign"), (8, "malignant"):
        for index, pixels in enumerate(digits.images[digits.target == digit][:30]):
            Image.fromarray(np.uint8(pixels * 15)).save(ROOT / "scans" / f"{digit}-{index}.png")
            rows.append(f"{digit}-{index}.png,{name},P{digit}{index // 3}")
    (ROOT / "scans" / "labels.csv").write_text("\n".join(rows))


def write_backbone():
    name, arguments = "vit_tiny_patch16_224", {"patch_size": 4, "embed_dim": 6, "depth": 1}
    arguments |= {"img_size": 8, "num_classes": 2}
    torch.manual_seed(0)
    (ROOT / "backbone").mkdir()
    save_file(
        timm.create_model(name, **arguments).state_dict(), ROOT / "backbone/model.safetensors"
    )
    settings = timm.models.get_pretrained_cfg(name).to_dict(remove_source=True)
    settings |= {"input_size": [3, 8, 8], "num_classes": 2}
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": settings}
    (ROOT / "backbone/config.json").write_text(json.dumps(config))


def train_and_register(name, recipe, settings, plugins=()):
    run_id = pipeline.train(recipe, ["train.epochs=3", *settings], plugins=plugins).run_id
    pipeline.register(run_id, name=name, plugins=plugins)
    evaluation = pipeline.evaluate(run_id, plugins=plugins)
    paths = [image.path for image in evaluation.images]
    predictions = pipeline.predict(run_id, *paths, plugins=plugins)
    return {
        "id": run_id,
        "metrics": evaluation.metrics,
        "predictions": list(map(vars, predictions)),
    }


def interrupt_sweep(epoch_count, settings):
    previous, command = find(), [sys.executable, "-P", "-m", "pipeline", "sweep", "folder"]
    process = subprocess.Popen([*command, *settings])

    def count_epochs():
        return sum(len(trial.epochs) for trial in Journal.open(find()).trials)

    while find() == previous or count_epochs() < epoch_count:
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130
    return find().name


def anonymize_member(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if Path(member.name).name in ("cache", "__pycache__") else member


def main():
    assert pipeline.__version__ == "0.5.0"
    os.environ.update(CAPSNET_HOME=str(ROOT / "home"), LOGNAME="user")
    write_images()
    write_backbone()
    example = Path(pipeline.__file__).parents[1] / "docs/examples/my_routing.py"
    plugin = shutil.copy(example, ROOT)
    threshold = ["train.sensitivity=0.7", "train.positive=malignant"]
    backbone = [f"model.backbone={ROOT}/backbone", "model.feature_depths=1"]
    runs = {
        "grouped": ("folder", [*TINY, TABLE, *threshold]),
        "calibrated": ("folder", [*TINY, IMAGES, "train.epochs=1", "data.limit=30"]),
        "backbone": ("photos", [*COMMON, IMAGES, *backbone]),
        "plugin": ("folder", [*TINY, IMAGES, "model.routing=mine"], [plugin]),
    }
    expected = {name: train_and_register(name, *run) for name, run in runs.items()}
    folds = [*TINY, TABLE, "train.epochs=4", "sweep.concurrency=1", "--folds", "3"]
    sweep_id = interrupt_sweep(6, folds)
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy = shutil.copytree(ROOT, Path(temporary_directory) / ROOT.name)
        pipeline.sweep(sweep_id, resume=True)
        trials = [
            [trial.outcome, [epoch.metrics["val/loss"] for epoch in trial.epochs]]
            for trial in Journal.open(find(sweep_id)).trials
        ]
        expected["folds"] = {"id": sweep_id, "trials": trials}
        (copy / "expected.json").write_text(json.dumps(expected))
        sqlite3.connect(copy / "home" / "mlflow.db").execute("VACUUM")
        with tarfile.open(Path(__file__).with_name("store-0.5.0.tar.xz"), "w:xz") as archive:
            archive.add(copy, ".", filter=anonymize_member)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
