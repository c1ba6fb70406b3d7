"""The rows of `predict`, and its resumable Parquet output, with an untrained model."""

import csv
import io
import json
import signal
import zipfile
from pathlib import Path

import forks
import numpy as np
import pandas as pd
import pytest
from harness import Process, save_image, start_capsnet, write_table

import pipeline
from benchmarks.predict import save_tiny_model
from pipeline import InputError
from pipeline.config.schema import Data
from pipeline.data.sources import open_source
from pipeline.files import write_csv
from pipeline.inference import batch_job
from pipeline.inference.inputs import Inputs
from pipeline.terminal import predictions as writers

MODEL = "tiny.ckpt"
SCORE_HEADINGS = ["score/a", "score/b", "score/c"]
IMAGES = np.random.RandomState(0).randint(256, size=(10, 28, 28)).astype(np.uint8)
HEADER = ["order", "path", "label", "error", "input/label", "note"]
ROWS = [
    ["007", "images/missing.png", "x", "", "y", "NA"],
    ["008", "./images/1.png", "", "none", "", " padded "],
    ["008", "./images/1.png", "", "none", "", " padded "],
    ["1e3", "images\\2.png", "x", "", "", 'two\nlines, "quoted"'],
    ["-5", "broken.png", "x", "", "", "-"],
    ["010", "", "x", "", "", ""],
    ["011", " 3 ", "x", "", "", "é"],
]
HAS_ERROR = [True, False, False, False, True, True, False]
KILLED_CLI_SCRIPT = """
import os, signal
from pipeline.cli import main
from pipeline.inference import batch_job, parquet_output
write_part = parquet_output.ParquetOutput.write_part
def write_part_or_kill(self, key, index, table):
    if index == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    write_part(self, key, index, table)
parquet_output.ParquetOutput.write_part, batch_job.MAX_BATCH_ROWS = write_part_or_kill, 3
main()
"""


@pytest.fixture(autouse=True)
def write_files(home, in_process, monkeypatch):
    monkeypatch.setattr(batch_job, "MAX_BATCH_ROWS", 3)
    save_tiny_model(Path(MODEL))
    for index, image in enumerate(IMAGES):
        save_image(image, f"images/{index}.png")
    Path("broken.png").write_text("?")
    write_table("orders.csv", HEADER, ROWS)


def compute_scores(images):
    scores = pipeline.load(MODEL).predict(images[:, None])["scores"]
    assert len(np.unique(scores.round(3), axis=0)) == len(np.unique(images, axis=0))
    return scores


def list_scores(*paths):
    return [list(prediction.scores.values()) for prediction in pipeline.predict(MODEL, *paths)]


def render_output(write, *paths):
    with pytest.raises(InputError, match="missing or unreadable"):
        write(pipeline.predict(MODEL, *paths), file := io.StringIO())
    return file.getvalue()


def test_csv_keeps_the_input_cells_and_has_a_row_for_each_input():
    output = render_output(writers.write_predictions_csv, "orders.csv")
    header, *rows = csv.reader(io.StringIO(output))
    input_headings = ["order", "path", "input/input/label", "input/error", "input/label", "note"]
    assert header == [*input_headings, "label", *SCORE_HEADINGS, "error"]
    assert [row[:6] for row in rows] == ROWS
    assert [bool(row[-1]) for row in rows] == [not row[6] for row in rows] == HAS_ERROR
    scores = [list(map(float, row[7:10])) for row in rows if row[6]]
    np.testing.assert_allclose(scores, compute_scores(IMAGES[[1, 1, 2, 3]]), atol=1e-5)


def test_json_and_table_have_the_same_rows():
    paths = "orders.csv", "./images//0.png", "absent.png"
    rows = json.loads(render_output(writers.write_predictions_json, *paths))
    assert [row["path"] for row in rows] == [*(row[1] for row in ROWS), *paths[1:]]
    assert [row["label"] is None for row in rows] == [*HAS_ERROR, False, True]
    assert list(rows[0]["cells"].values()) == ROWS[0] and "line 2" in rows[0]["error"]
    _, *lines = render_output(writers.write_predictions_table, *paths).splitlines()
    assert [line.split()[0] == "error" for line in lines] == [*HAS_ERROR, False, True]


def test_tables_with_different_columns_share_one_header():
    Path("ids.csv").write_text('image_id,note,note\n4, "x, y",z\n5,x,y,z\n')
    Path("list.txt").write_text("images/6.png\n")
    output = render_output(writers.write_predictions_csv, "ids.csv", "list.txt", "images/7.png")
    header, *rows = csv.reader(io.StringIO(output))
    assert header[:5] == ["image_id", "note", "note.1", "path", "label"]
    assert [row[3] for row in rows] == ["4", "5", "images/6.png", "images/7.png"]
    assert rows[0][:3] == ["4", "x, y", "z"] and "more cells" in rows[1][-1]


def test_csv_escapes_formulas_but_not_numbers():
    write_csv([["-5", "+1.5e-3", "-", "-1+A1", "=1", "@a"]], file := io.StringIO())
    assert file.getvalue() == "-5,+1.5e-3,-,'-1+A1,'=1,'@a\n"


def test_npz_and_pixel_tables_give_the_scores_of_the_image_files():
    images = np.concatenate([IMAGES[:2], IMAGES[:1] % 2])  # the last could pass for 0..1
    pixel_rows = images.reshape(3, -1).tolist()
    np.savez("d.npz", images=images)
    header = ["id", *(f"pixel{index}" for index in range(784))]
    write_table("wide.csv", header, [["01", *row] for row in pixel_rows])
    write_table("cell.csv", ["id", "pixels"], [["01", str(row)] for row in pixel_rows])
    for name in "d.npz", "wide.csv", "cell.csv":
        np.testing.assert_allclose(list_scores(name), compute_scores(images), atol=1e-5)
    explanations = pipeline.explain(MODEL, "d.npz", cells=2)
    assert [item.file for item in explanations] == [
        f"heat-maps/d.npz[{index}].heat.png" for index in range(3)
    ]
    write_table("wide.csv", header, [["01", "x"], ["02", *pixel_rows[0]]])
    invalid_row, valid_row = Inputs(["wide.csv"])
    assert "line 2" in str(invalid_row.image)
    assert (valid_row.name, valid_row.cells) == ("wide.csv[1]", {"id": "02"})


def test_pixel_table_has_the_table_shape_of_the_model():
    save_tiny_model(Path(MODEL), data={"settings": {"table_shape": [14, 56]}})
    image = IMAGES[0].reshape(14, 56)
    save_image(image, "wide.png")
    write_table("cell.csv", ["pixels"], [[str(image.ravel().tolist())]])
    assert list_scores("cell.csv") == list_scores("wide.png")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path\n", "lists no images"),
        (b'path,note\nimages/1.png,"x\nimages/2.png,y\n', "not a valid CSV"),
        (b"path\n" + b"images/1.png\n" * 5000 + b"\xe9.png\n", "not UTF-8"),
    ],
    ids=["empty", "unclosed-quote", "encoding"],
)
def test_invalid_table_is_rejected_before_the_first_row(content, message):
    Path("bad.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        next(open_source("", str(Path("bad.csv").absolute()), Data(), False).iter_inputs())


def test_parquet_output_equals_the_stream_and_reports_errors_on_each_call():
    for _ in range(2):
        with pytest.raises(InputError, match=r"^3 input"):
            pipeline.predict(MODEL, "orders.csv", output="out/p.parquet", capsules=True)
    table = pd.read_parquet("out/p.parquet")
    assert table.iloc[:, :6].to_numpy().tolist() == ROWS
    assert table["error"].notna().tolist() == HAS_ERROR
    valid_rows = table[table["error"].isna()]
    expected = pipeline.load(MODEL).predict(IMAGES[[1, 1, 2, 3], None], capsules=True)
    assert valid_rows["label"].tolist() == expected["label"].tolist()
    np.testing.assert_allclose(valid_rows[SCORE_HEADINGS], expected["scores"], atol=1e-5)
    capsules = list(map(np.stack, valid_rows["capsules"]))
    np.testing.assert_allclose(capsules, expected["capsules"], atol=1e-5)
    assert list(Path("out").iterdir()) == [Path("out/p.parquet")]


@pytest.mark.slow
def test_killed_job_resumes_only_with_the_same_model_and_inputs(monkeypatch):
    arguments = "predict", MODEL, "images", "--output", "p.parquet"
    killed = Process("-c", KILLED_CLI_SCRIPT, *arguments, popen=forks.Fork)
    killed.wait_for_exit(-signal.SIGKILL)
    assert not Path("p.parquet").exists() and len(list(Path("p.parquet.partial").iterdir())) == 2
    Path("p.parquet.partial/notes.txt").write_text("mine")

    def assert_other_jobs_are_rejected():
        with pytest.raises(InputError, match="another model"):
            pipeline.predict(save_tiny_model(Path("other.ckpt"), 1), "images", output="p.parquet")
        with pytest.raises(InputError, match="--capsules"):
            pipeline.predict(MODEL, "images", output="p.parquet", capsules=True)
        save_image(IMAGES[1], "images/0.png")
        with pytest.raises(InputError, match="other inputs"):
            pipeline.predict(MODEL, "images", output="p.parquet")
        save_image(IMAGES[0], "images/0.png")

    assert_other_jobs_are_rejected()
    task_counts = []

    def map_in_reverse(model, capsules, read_batch, batch_count):
        task_counts.append(batch_count)
        for index in reversed(range(batch_count)):
            read_batch(index)  # the attempt of a worker that is then lost
            yield index, batch_job._predict_batch(model, capsules, read_batch(index))

    monkeypatch.setattr(batch_job, "_map_batches", map_in_reverse)
    assert pipeline.predict(MODEL, "images", output="p.parquet") == 10 and task_counts == [2]
    assert_other_jobs_are_rejected()
    table = pd.read_parquet("p.parquet")
    assert table["path"].tolist() == [f"images/{index}.png" for index in range(10)]
    np.testing.assert_allclose(table[SCORE_HEADINGS], compute_scores(IMAGES), atol=1e-5)
    assert [file.name for file in Path("p.parquet.partial").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("output", ["orders.csv", "images", "other.parquet", "empty"])
def test_output_does_not_replace_other_files(output):
    pd.DataFrame({"a": [1]}).to_parquet("other.parquet")
    Path("empty").touch()
    with pytest.raises(InputError, match="is not an output of"):
        pipeline.predict(MODEL, "images", output=output)


def test_output_created_during_the_job_is_not_replaced(monkeypatch):
    predict_batch = batch_job._predict_batch

    def create_file_and_predict(*arguments):
        Path("p.parquet").write_text("mine")
        return predict_batch(*arguments)

    monkeypatch.setattr(batch_job, "_predict_batch", create_file_and_predict)
    with pytest.raises(InputError, match="is not an output of"):
        pipeline.predict(MODEL, "images", output="p.parquet")
    assert Path("p.parquet").read_text() == "mine"


@pytest.mark.slow
def test_cli_keeps_typed_paths_and_exits_with_2_after_all_rows():
    run = start_capsnet("predict", MODEL, "absent.png", "./images/", "--csv").wait_for_exit(2)
    paths = [row["path"] for row in csv.DictReader(io.StringIO(run.out))]
    assert paths == ["absent.png", *(f"./images/{index}.png" for index in range(10))]
    assert "absent.png" in run.err


def test_paths_inside_a_zip_file_are_predicted_under_their_typed_names():
    with zipfile.ZipFile("scans.zip", "w") as archive:
        for name in "images/0.png", "images/1.png":
            archive.write(name)
    predictions = list(pipeline.predict(MODEL, "scans.zip/images", "scans.zip/images/1.png"))
    names = [prediction.path.removeprefix("scans.zip/images/") for prediction in predictions]
    assert names == ["0.png", "1.png", "1.png"]
    scores = [list(prediction.scores.values()) for prediction in predictions]
    np.testing.assert_allclose(scores, compute_scores(IMAGES[[0, 1, 1]]), atol=1e-5)
