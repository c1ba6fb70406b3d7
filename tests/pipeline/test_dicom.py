"""DICOM input, the rejection of volumes and signals, and the served model's error replies."""

import base64
import gzip
import io
import json
import logging
import shutil
import sys
import urllib.error
import urllib.request
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from harness import (
    SHAPES,
    draw_shapes,
    draw_texture,
    find_free_port,
    is_reachable,
    save_image,
    start_mlflow,
    write_table,
)

import pipeline
from capsnet.serving.images import ImageError, Preprocessing, decode_image_values, decode_to_pixels
from pipeline import InputError
from pipeline.config.schema import Data
from pipeline.data.load import load_dataset, load_snapshot

pydicom = pytest.importorskip("pydicom")
pytestmark = pytest.mark.usefixtures("in_process")

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
MARKER = "ZQXJ"  # in every identifying value
RAMP = np.arange(0, 4096, 16, dtype=np.uint16).reshape(16, 16)


def encode_dicom(stored, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(stored, photometric, 8 if stored.itemsize == 1 else 12)
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # some values are invalid on purpose
        dataset.update(tags)
        dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def make_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def make_lut(table, first_value, bit_count):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(table), first_value, bit_count])
    item.add_new("LUTData", "OW", table.astype("<u2").tobytes())
    return item


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def write_scans(root, count=60, suffix=".dcm"):
    """Write CT slices, three for each patient, and return the patient number by file name."""
    patients = {}
    for index, (image, label) in enumerate(zip(*draw_shapes(count), strict=True)):
        content = encode_dicom(
            image.astype("u2") * 4 + 500,
            RescaleSlope=1,
            RescaleIntercept=-1024,
            WindowCenter=0,
            WindowWidth=1200,
            PatientID=f"{MARKER}{index // 3}",
            PatientName=f"{MARKER}^Jane",
            AccessionNumber=f"{MARKER}-A",
        )
        write_file(f"{root}/{SHAPES[label]}/IM{index}{suffix}", content)
        patients[f"IM{index}{suffix}"] = index // 3
    return patients


def decode_values(content, **fields):
    return decode_image_values(content, Preprocessing((1, 1, 1), **fields), 1).values.squeeze()


def read_sample(name):
    return (SAMPLES / name).read_bytes()


def compute_linear_window(values, center, width):
    """The formula of DICOM PS3.3, C.11.2.1.2.1."""
    return np.clip(((values - (center - 0.5)) / (width - 1) + 0.5) * 255, 0, 255)


def assert_levels_match(actual, expected):
    assert actual.dtype == np.uint8 and np.ptp(actual) > 50
    assert np.abs(actual - expected).max() <= 0.501


def describe_path(path, *overrides):
    return pipeline.describe_data("folder", [f"data.path={path}", *overrides])


def load_path(path, **settings):
    return load_snapshot(Data(name="folder", path=path, **settings))


def test_ct_sample_is_rescaled_and_windowed():
    content = read_sample("CT_small.dcm")
    start = content.index(b"\xe0\x7f\x10\x00OW") + 12
    hounsfield = np.frombuffer(content, "<i2", 128 * 128, start).reshape(128, 128) - 1024.0
    assert np.array_equal(decode_values(content), hounsfield)
    expected = np.interp(hounsfield, [-160, 240], [0, 255])
    assert_levels_match(decode_values(content, window=(40, 400)), expected)


@pytest.mark.parametrize(
    "variant", ["", "_implicit", "_bigendian", "_expb", "_padded", "_RLE", "_jp2klossless"]
)
def test_mr_sample_uses_its_window_in_every_transfer_syntax(variant):
    content = read_sample("MR_small.dcm")
    start = content.index(b"\xe0\x7f\x10\x00OW") + 12
    stored = np.frombuffer(content, "<i2", 64 * 64, start).reshape(64, 64)
    actual = decode_values(read_sample(f"MR_small{variant}.dcm"))
    assert_levels_match(actual, compute_linear_window(stored, 600, 1600))


@pytest.mark.parametrize(
    "name", ["rgb_rle", "rgb_rle_16bit", "rgb_jpeg_dcmtk", "ybr_full_422_uncompressed"]
)
def test_color_samples_become_rgb(name):
    values = decode_values(read_sample(f"SC_{name}.dcm"))
    red_green_blue_bars = values[[5, 25, 45], 50]
    np.testing.assert_allclose(red_green_blue_bars, 255 * np.eye(3), atol=6)


def test_palette_sample_becomes_rgb():
    dataset = pydicom.dcmread(SAMPLES / "examples_palette.dcm")
    indices = np.frombuffer(dataset.PixelData, "u1").reshape(dataset.Rows, dataset.Columns)
    green = np.frombuffer(dataset.GreenPaletteColorLookupTableData, "<u2")[indices] / 257
    assert_levels_match(decode_values(read_sample("examples_palette.dcm"))[..., 1], green)


@pytest.mark.parametrize("is_signed", [0, 1])
def test_unused_bits_are_dropped_as_in_pydicom(is_signed):
    words = np.random.RandomState(0).bytes(RAMP.nbytes)
    content = encode_dicom(RAMP, PixelData=words, PixelRepresentation=is_signed)
    expected = pydicom.dcmread(io.BytesIO(content)).pixel_array
    assert np.ptp(expected) < 4096 and np.array_equal(decode_values(content), expected)


def test_file_window_variants():
    window = {"WindowCenter": 2000, "WindowWidth": 1000}
    linear = compute_linear_window(RAMP, 2000, 1000)
    rescale = {"RescaleSlope": 2, "RescaleIntercept": -1000}
    rescaled = compute_linear_window(2.0 * RAMP - 1000, 2000, 1000)
    table = np.rint(np.sqrt(np.arange(2048) / 2047) * 255)
    enhanced = make_item(
        PixelValueTransformationSequence=[make_item(**rescale)],
        FrameVOILUTSequence=[make_item(**window)],
    )
    for tags, expected in (
        ({"WindowCenter": [2000, 50], "WindowWidth": [1000, 10]}, linear),
        (window | {"RescaleSlope": None, "RescaleIntercept": None}, linear),
        (window | rescale, rescaled),
        ({"SharedFunctionalGroupsSequence": [enhanced]}, rescaled),
        (window | {"photometric": "MONOCHROME1"}, 255 - linear),
        (window | {"VOILUTFunction": "SIGMOID"}, 255 / (1 + np.exp(-4 * (RAMP - 2000.0) / 1000))),
        (window | {"VOILUTFunction": "LINEAR_EXACT"}, np.interp(RAMP, [1500, 2500], [0, 255])),
        (
            {"VOILUTSequence": [make_lut(table, 1000, 8)]},
            np.interp(RAMP, 1000 + np.arange(2048), table),
        ),
        (
            window | {"ModalityLUTSequence": [make_lut(np.arange(4096) * 2, 0, 16)]},
            compute_linear_window(2.0 * RAMP, 2000, 1000),
        ),
    ):
        assert_levels_match(decode_values(encode_dicom(RAMP, **tags)), expected)


def test_values_are_kept_without_a_usable_window():
    for center, width in (None, None), (0, 0):
        content = encode_dicom(RAMP, WindowCenter=center, WindowWidth=width)
        assert np.array_equal(decode_values(content), RAMP)
    assert np.array_equal(decode_values(encode_dicom(RAMP, "MONOCHROME1")), 4095 - RAMP)


def test_file_without_a_preamble_is_decoded():
    dataset = pydicom.dcmread(io.BytesIO(encode_dicom(RAMP)))
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, pydicom.Dataset(dict(dataset.items())), implicit_vr=True)
    assert b"DICM" not in buffer.getvalue()
    assert np.array_equal(decode_values(buffer.getvalue()), RAMP)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SC_rgb_rle_2frame.dcm", "2 frames. The network is 2-D: save each slice"),
        ("test-SR.dcm", "without pixel data"),
        ("MR_truncated.dcm", "corrupt or truncated"),
        ("JPEG-lossy.dcm", "no installed decoder .*JPEG Extended.*pylibjpeg"),
        ("MR_small_jpeg_ls_lossless.dcm", "no installed decoder .*JPEG-LS.*pylibjpeg"),
    ],
)
def test_unusable_sample_names_the_cause(name, message):
    with pytest.raises(ImageError, match=message):
        decode_to_pixels(read_sample(name), Preprocessing((1, 8, 8)), name)


def test_missing_pydicom_names_the_extra(monkeypatch):
    write_scans("d", 6, suffix="")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"pip install '\.\[dicom\]'"):
        load_path("d")


def test_invalid_tags_are_not_quoted(caplog):
    valid = encode_dicom(RAMP, WindowCenter="1234", WindowWidth=99, SpecificCharacterSet="ISO_IR 6")
    assert valid.count(b"1234" + b"\x28\0") == 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        caplog.set_level(logging.DEBUG)
        decode_values(valid.replace(b"ISO_IR 6", 2 * MARKER.encode()))
        with pytest.raises(ImageError, match="corrupt") as exception_info:
            content = valid.replace(b"1234\x28\0", MARKER.encode() + b"\x28\0")
            decode_to_pixels(content, Preprocessing((1, 8, 8)), "file")
    assert not caught and MARKER not in f"{exception_info.value}{caplog.text}"


@pytest.mark.parametrize("suffix", [".dcm", "", ".1.2.840"])
def test_patients_stay_in_one_split_in_a_directory_and_a_table(suffix):
    patients = write_scans("d", suffix=suffix)
    files = sorted(Path("d").glob("*/*"))
    write_table("t.csv", ["path", "label"], [(file, file.parent.name) for file in files])
    shutil.copy(SAMPLES / "dicomdirtests/DICOMDIR", "d")
    shutil.copy(SAMPLES / "test-SR.dcm", files[0].parent)
    summary = describe_path("d")
    splits = defaultdict(set)
    for image in summary.images:
        splits[patients[Path(image.path).name]].add(image.split)
    assert len(summary.images) == 60 and all(len(names) == 1 for names in splits.values())
    assert sum(summary.groups.values()) == 20 and MARKER not in repr(summary)
    assert "DICOM files: 60 with their own window" in summary.notes
    assert set(map(repr, describe_path("t.csv").images)) == set(map(repr, summary.images))
    assert not describe_path("d", "data.group=none").groups


def test_group_column_is_merged_with_patient_ids():
    rows = []
    for index, (patient_id, case) in enumerate(
        [("A", 1), ("A", 2), ("B", 2), ("C", 3), ("Anonymous", 3), ("Anonymous", 4), ("", "")]
    ):
        write_file(f"{index}.dcm", encode_dicom(draw_texture(index), PatientID=patient_id))
        rows.append((f"{index}.dcm", "ab"[index % 2], case))
    write_table("t.csv", ["path", "label", "case"], rows)
    groups = load_path("t.csv").groups.tolist()
    assert [groups.index(name) for name in groups] == [0, 0, 0, 3, 3, 5, 6]
    assert groups[5:] == ["4", ""]
    assert load_path("t.csv", group="case").groups.tolist() == [*"122334", ""]


def test_identity_is_independent_of_the_window():
    write_scans("d")
    data = Data(name="folder", path="d", window=(0, 300))
    parent = load_dataset(data)
    for settings in {}, {"window": (-300, 500)}, {"pixel_range": (-600, 200)}:
        snapshot = load_path("d", **settings)
        assert not np.array_equal(snapshot.images, parent.snapshot.images)
        assert np.array_equal(snapshot.identities, parent.snapshot.identities)
    equivalent = load_path("d", window=(-200, 800))
    np.testing.assert_allclose(snapshot.images.astype(int), equivalent.images, atol=1)


def test_8_bit_dicom_equals_png():
    for index in range(6):
        save_image(draw_texture(index), f"png/{index % 2}/{index}.png")
        content = encode_dicom(255 - draw_texture(index), "MONOCHROME1")
        write_file(f"dicom/{index % 2}/{index}.dcm", content)
    png, dicom = load_path("png"), load_path("dicom")
    assert np.array_equal(png.images, dicom.images)
    assert np.array_equal(png.identities, dicom.identities)
    for settings, message in (
        (["data.window=[40,400]"], "is for DICOM files"),
        (["data.window=[40,0]"], "positive width"),
        (["data.window=[40,400]", "data.pixel_range=[0,9]"], "Unset one"),
        (["data.group=PatientID"], "no image is a DICOM file"),
    ):
        with pytest.raises(InputError, match=message):
            describe_path("png", *settings)


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
def test_nifti_is_rejected(name):
    content = bytes(344) + b"n+1\0" + bytes(1000)
    content = gzip.compress(content) if name.endswith(".gz") else content
    for label in "ab":
        write_file(f"d/{label}/{name}", content)
    write_table("t.csv", ["path", "label"], [(f"d/{label}/{name}", label) for label in "ab"])
    message = "NIfTI volume. The network is 2-D: save each slice"
    for path in "d", "t.csv", f"d/a/{name}":
        with pytest.raises(InputError, match=message):
            describe_path(path)
    with pytest.raises(ImageError, match=message):
        decode_to_pixels(content, Preprocessing((1, 8, 8)), name)


@pytest.mark.parametrize(("shape", "hint"), [((8, 8, 8, 1), "each slice"), ((187,), "spectrogram")])
def test_volume_and_signal_arrays_are_rejected(shape, hint):
    np.savez("a.npz", images=np.zeros((6, *shape)), labels=np.arange(6) % 2)
    with pytest.raises(InputError, match=f"network is 2-D.*{hint}"):
        describe_path("a.npz")


def post_request(url, body):
    """Return the status and the text of the reply."""
    text = body if isinstance(body, str) else json.dumps(body)
    headers = {"Content-Type": "application/json"}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, text.encode(), headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


@pytest.mark.slow
def test_served_dicom_model_matches_training_and_leaks_nothing(store, home, capfd):
    write_scans("d", 90, suffix="")
    overrides = ["data.path=d", "data.window=[-100,700]", "train.epochs=1", "pictures=false"]
    overrides += ["model.kind=cnn", "train.gpus_per_worker=0", "train.cpus_per_worker=1"]
    pipeline.train("folder", overrides)
    uri = pipeline.register(name="ct").model_uri
    evaluated = pipeline.evaluate(uri).images
    files = [Path(image.path) for image in evaluated]
    expected = [image.scores for image in evaluated]
    predicted = [list(prediction.scores.values()) for prediction in pipeline.predict(uri, *files)]
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
    (requirements,) = home.rglob("requirements.txt")
    assert f"pydicom=={pydicom.__version__}" in requirements.read_text()

    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    encoded = [base64.b64encode(file.read_bytes()).decode() for file in files]
    truncated = base64.b64encode(files[0].read_bytes()[:-100]).decode()
    command = ["models", "serve", "-m", requirements.parent, "-p", port, "--env-manager", "local"]
    with start_mlflow(*command) as server:
        server.wait_until(lambda: is_reachable(f"{url}/ping"))
        _, reply = post_request(f"{url}/invocations", {"inputs": encoded})
        np.testing.assert_allclose(json.loads(reply)["predictions"]["scores"], expected, atol=1e-5)
        for body, message in (
            ({"inputs": [encoded[0], "AAAA"]}, "Input 1 is not an image"),
            ({"inputs": [truncated]}, "truncated DICOM"),
            ({"inputs": [encoded]}, "shape [N, 1, 24, 24]"),
            ({"inputs": encoded[0]}, "not one image"),
            ({"inputs": encoded, "params": {"capsules": "yes"}}, "Invalid parameters"),
            ({"inputs": encoded, "params": []}, "must be a dictionary"),
            ({"instances": [{"b64": encoded[0]}]}, "Expected JSON"),
            ({"image": encoded[0]}, "must be a JSON dictionary"),
            (json.dumps({"inputs": encoded})[:-1], "Expected JSON"),
        ):
            status, reply = post_request(f"{url}/invocations", body)
            assert status == 400 and message in reply and encoded[0][170:200] not in reply, reply
        output = server.out + server.err + "".join(capfd.readouterr())
    assert MARKER not in output and encoded[0][170:200] not in output
    for file in filter(Path.is_file, home.rglob("*")):
        content = file.read_bytes()
        assert not any(MARKER.encode(code) in content for code in ("utf-8", "utf-32-le")), file
