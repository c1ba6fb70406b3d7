"""Have release 0.4.1 write the store that test_released.py opens.

    git worktree add /tmp/capsnet-0.4.1 e553c2e
    PYTHONPATH=/tmp/capsnet-0.4.1 python tests/pipeline/released/make_store_0_4_1.py

`expected.json` in the archive holds what that release computed from the store: scores, splits,
and the losses of the interrupted sweeps after a resume.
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
from PIL import Image
from pipeline.registry.evaluation import own_dataset
from pipeline.sweeps.journal import Journal, find
from sklearn.datasets import load_digits

import pipeline

ROOT = Path("/tmp/capsnet-store")
TINY = [
    *("model.conv_channels=4", "model.primary_types=1", "model.primary_dim=4", "model.class_dim=4"),
    *("model.decoder_hidden=[2]", "train.precision=fp32", "train.cpus_per_worker=1"),
    *("pictures=false", "data.image_size=12", "train.batch_size=8"),
]


def write_images():
    """Write 8×8 digits as a directory, and as a table of low-contrast 16-bit files with groups."""
    digits, rows = load_digits(), ["path,tags,patient_id"]
    for digit, name in enumerate(["zero", "one", "zero one"]):
        (ROOT / "images" / name).mkdir(parents=True)
        (ROOT / "scans").mkdir(exist_ok=True)
        for index, pixels in enumerate(digits.images[digits.target == digit][:20]):
            Image.fromarray(np.uint8(pixels * 15)).save(ROOT / "images" / name / f"{index}.png")
            Image.fromarray(np.uint16(pixels * 500)).save(ROOT / "scans" / f"{digit}-{index}.png")
            rows.append(f"{digit}-{index}.png,{name},{index // 2}")
    (ROOT / "scans" / "labels.csv").write_text("\n".join(rows))


def train_and_evaluate(name, *settings):
    run = pipeline.train("folder", [*TINY, "train.epochs=6", *settings])
    model = pipeline.load(run.run_id)
    files = sorted((ROOT / name).glob("**/*.png"))[::10]
    return {
        "id": run.run_id,
        "metrics": pipeline.evaluate(run.run_id).metrics,
        "test_rows": own_dataset(model).test.tolist(),
        "scores": {p.path: p.scores for p in pipeline.predict(run.run_id, *files)},
    }


def interrupt_sweep(epoch_count, *settings):
    previous, command = find(), [sys.executable, "-P", "-m", "pipeline", "sweep", "folder", *TINY]
    process = subprocess.Popen([*command, f"data.path={ROOT}/images", "train.epochs=4", *settings])
    while (
        find() == previous or sum(len(t.epochs) for t in Journal.open(find()).trials) < epoch_count
    ):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130
    return {"id": find().name}


def anonymize_member(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if Path(member.name).name in ("cache", "__pycache__") else member


def main():
    assert pipeline.__version__ == "0.4.1"
    os.environ.update(CAPSNET_HOME=str(ROOT / "home"), LOGNAME="user")
    write_images()
    expected = {"folder": train_and_evaluate("images", f"data.path={ROOT}/images")}
    pipeline.register(name="released")
    expected["table"] = train_and_evaluate(
        "scans", f"data.path={ROOT}/scans/labels.csv", "model.kind=cnn"
    )
    grid = ["sweep.search=grid", "sweep.concurrency=1"]
    grid.append("sweep.space={optim.lr: {choice: [0.02, 0.0001, 0.03]}}")
    expected["asha"] = interrupt_sweep(2, *grid)
    expected["pbt"] = interrupt_sweep(4, *grid, "sweep.scheduler=pbt")
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy = shutil.copytree(ROOT, Path(temporary_directory) / ROOT.name)
        for name in "asha", "pbt":
            pipeline.sweep(expected[name]["id"], resume=True)
            expected[name]["trials"] = [
                [trial.outcome, [epoch.metrics["val/loss"] for epoch in trial.epochs]]
                for trial in Journal.open(find(expected[name]["id"])).trials
            ]
        (copy / "expected.json").write_text(json.dumps(expected))
        sqlite3.connect(copy / "home" / "mlflow.db").execute("VACUUM")
        with tarfile.open(Path(__file__).with_name("store-0.4.1.tar.xz"), "w:xz") as archive:
            archive.add(copy, ".", filter=anonymize_member)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
