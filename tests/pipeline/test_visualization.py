"""Figures and HTML pages, tested in Chromium and through `capsnet ui`."""

import io
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from harness import (
    TINY_OVERRIDES,
    connect_to_mlflow,
    find_free_port,
    is_reachable,
    load_latest_journal,
    make_mlflow_server_arguments,
    start_capsnet,
    start_mlflow,
    wait_until,
    write_digits,
)
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import pipeline
from capsnet import CapsNetModule
from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Data
from pipeline.data.load import load_dataset
from pipeline.environment import redact_secrets
from pipeline.tracking.pages import WORKFLOW_QUERY, get_runs_page
from pipeline.visualization import publish
from pipeline.visualization.mistakes import count_label_outcomes
from pipeline.visualization.samples import collect_samples

CLASS_NAMES = ("<img src=x onerror=alert(1)>", "$x^{$", "犬")
BROWSER_TIMEOUT_MILLISECONDS = 480_000  # only a failing test waits this long
READ_CANVAS_SCRIPT = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, timeout=BROWSER_TIMEOUT_MILLISECONDS
        )
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        dialogs = []
        page.on("dialog", lambda dialog: dialogs.append(dialog.message))
        page.set_default_timeout(BROWSER_TIMEOUT_MILLISECONDS)
        expect.set_options(timeout=BROWSER_TIMEOUT_MILLISECONDS)
        yield page
        assert not dialogs


def follow_link(page, name):
    """Open the link `name` in this tab; a click would open a new one."""
    link = page.get_by_role("link", name=name, exact=True).first
    page.goto(link.evaluate("link => link.href"))


def check_explorer(frame, samples):
    """Select the second example, move a slider, and compare the pixels with PyTorch's."""
    frame.locator("#examples button").nth(1).click()
    initial_pixels = frame.locator("#reconstruction").evaluate(READ_CANVAS_SCRIPT)
    frame.locator("#sliders input").nth(2).fill("0.4")
    pixels = frame.locator("#reconstruction").evaluate(READ_CANVAS_SCRIPT)
    capsules = samples.capsules[samples.select_examples(2)[1:]].clone()
    label = capsules.norm(dim=2).argmax(1)
    capsules[0, label, 2] += 0.4
    with torch.no_grad():
        expected = samples.model.net.reconstruct(capsules, label)[0].permute(1, 2, 0).numpy() * 255
    actual = np.reshape(pixels, (*expected.shape[:2], 4))[..., :3]
    assert pixels != initial_pixels and np.abs(actual - expected).max() <= 2


def open_runs_page(page, base_url):
    """Open the URL that `capsnet ui` prints, and return the link to the best trial."""
    page.goto(redact_secrets(f"{base_url}/{get_runs_page(load_latest_journal().header)}"))
    winner_name = re.compile(r"★ [01]\.\d{4} #0 lr=0.0001")
    winner_link = page.locator(".ag-row[row-index='0']").get_by_role("link", name=winner_name)
    expect(winner_link).to_be_visible()
    for text in "capsnet.outcome", "val/best_accuracy", "finished":
        expect(page.get_by_text(text, exact=True).first).to_be_visible()
    return winner_link


@pytest.mark.slow
def test_ui_shows_sweep_artifacts_and_registers_best_model(
    store, page, tmp_path, home, monkeypatch
):
    """The sweep is tracked by a plain `mlflow server`, and `capsnet ui` opens the same store."""
    image_directory = write_digits(tmp_path / "images", CLASS_NAMES, images_per_class=40)
    ui_port, server_port = find_free_port(), find_free_port()
    ui_url = f"http://127.0.0.1:{ui_port}"
    server_url = f"http://127.0.0.1:{server_port}"
    with (
        start_capsnet("ui", "--port", ui_port) as ui,
        start_mlflow(*make_mlflow_server_arguments(home, server_port)) as server,
    ):
        ui.wait_until(lambda: is_reachable(f"{ui_url}/health"))
        server.wait_until(lambda: is_reachable(f"{server_url}/health"))
        assert ui.get_listening_addresses() == {"127.0.0.1"}
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server_url)
        settings = [
            f"data.path={image_directory}",
            *TINY_OVERRIDES,
            "train.epochs=3",
            "train.batch_size=8",
        ]
        grid = ["sweep.search=grid", "sweep.space={optim.lr: {choice: [1e-4, 1e-9]}}"]
        result = pipeline.sweep(
            "folder", [*settings, *grid, "pictures=true", "sweep.concurrency=1"]
        )
        best_run_id = result.best_run_id
        remote_client = connect_to_mlflow()
        assert len(remote_client.list_artifacts(best_run_id, "pictures")) == 10
        experiment_id = remote_client.get_run(best_run_id).info.experiment_id
        runs_url = f"{ui_url}/#/experiments/{experiment_id}/runs"

        winner_link = open_runs_page(page, server_url)
        page.reload()  # MLflow drops the view's columns, and keeps its filter and order
        expect(winner_link).to_be_visible()
        expect(page.locator(".ag-row[row-index='1']").get_by_text("2) 0.")).to_be_visible()
        open_runs_page(page, ui_url).click()
        expect(page.get_by_role("tab", name="Model metrics")).to_be_visible()
        expect(page.get_by_role("link", name="Model registry")).to_be_visible()
        page.goto(f"{runs_url}/{result.sweep_id}?{WORKFLOW_QUERY}")
        follow_link(page, "Its reconstructions by epoch")
        expect(page.locator("img[src^='data:image'], img[src^='blob:']").first).to_be_in_viewport()
        page.go_back()
        follow_link(page, "trial 0")
        expect(page).to_have_url(re.compile(best_run_id))

        # Register the winner in the UI as the champion, then a better model from Python.
        follow_link(page, "folder-trial-0")
        page.get_by_role("button", name="Register model").click()
        page.get_by_role("dialog").get_by_role("combobox").click()
        page.get_by_text("Create New Model").last.click()
        page.get_by_placeholder("Input a model name").fill("shapes")
        page.get_by_role("button", name="Register", exact=True).click()
        wait_until(lambda: remote_client.search_model_versions("name = 'shapes'"))
        remote_client.set_registered_model_alias("shapes", "champion", "1")
        better_run_id = pipeline.train("folder", settings).run_id
        registration = pipeline.register(better_run_id, name="shapes")
        assert (registration.version, registration.promoted) == (2, True)
        assert "of version 1" in registration.reason
        assert pipeline.register(result.sweep_id, name="shapes").version == 1

        page.goto(f"{ui_url}/#/models/shapes/versions/2")
        expect(page.get_by_text("champion").first).to_be_visible()
        expect(page.get_by_text('"models:/shapes/2"').first).to_be_visible()
        expect(page.locator(f"a[href*='{better_run_id}']").first).to_be_visible()
        follow_link(page, f"folder-{better_run_id[:8]}")
        for text in "test/accuracy", "optim.lr", "images test", "shapes":
            expect(page.get_by_text(text).first).to_be_visible()

        page.goto(f"{runs_url}/{best_run_id}/model-metrics")
        chart_image = page.locator("main img[src^='blob:']").first
        page.get_by_role("button", name="Add chart").first.hover()
        wait_until(lambda: page.mouse.wheel(0, 900) or chart_image.count())  # charts load lazily
        wait_until(lambda: chart_image.evaluate("image => image.naturalWidth"))

        page.goto(f"{runs_url}/{best_run_id}/artifacts/explorer.html")
        frame = page.frame_locator("iframe")
        model = pipeline.load(best_run_id)
        expect(frame.locator("#scores span")).to_have_text(model.classes)
        dataset = load_dataset(Data(name="folder", path=str(image_directory), validation=0.15))
        check_explorer(frame, collect_samples(model, dataset))

        page.goto(f"{runs_url}/{result.sweep_id}/artifacts/report.html")
        expect(frame.locator("#leaderboard tr")).to_have_count(3)
        expect(frame.locator("#command")).to_contain_text("train.cpus_per_worker=1")
        plots = frame.locator("img")
        wait_until(lambda: plots.evaluate_all("plots => plots.every(plot => plot.complete)"))
        assert min(plots.evaluate_all("plots => plots.map(plot => plot.naturalWidth)")) > 0
        ui.popen.send_signal(signal.SIGINT)
        ui.wait_for_exit()
        wait_until(lambda: not ui.list_processes())


@pytest.mark.slow
def test_visualizations_support_100_classes_of_rgb_images(page, tmp_path, monkeypatch):
    pixels = np.random.RandomState(0).randint(256, size=(400, 20, 30, 3), dtype=np.uint8)
    names = [f"</script><b>class {index}" for index in range(100)]
    np.savez("data.npz", images=pixels, labels=np.arange(400) % 100, classes=names)
    module = CapsNetModule((3, 20, 30), names, {"conv_channels": 8, "primary_types": 2})
    module.net.routed[0].resample_weight(3)
    checkpoint = {"hyper_parameters": module.hparams, "state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    samples = collect_samples(
        Predictor(checkpoint), load_dataset(Data(name="folder", path="data.npz"))
    )
    artifacts = {
        path: render_artifact()
        for path, render_artifact in publish.list_artifact_renderers(samples).items()
    }
    for path in (path for path in artifacts if path.endswith(".png")):
        assert 300 < Image.open(io.BytesIO(artifacts[path])).width < 3000, path
    (tmp_path / "explorer.html").write_bytes(artifacts["explorer.html"])
    assert len(artifacts["explorer.html"]) < 8e6
    requests = []
    page.set_viewport_size({"width": 514, "height": 474})  # MLflow's artifact pane
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "explorer.html").as_uri())
    expect(page.locator("#scores span")).to_have_text(names)
    check_explorer(page, samples)
    page.locator("#sliders input").last.scroll_into_view_if_needed()
    expect(page.locator("#reconstruction")).to_be_in_viewport(ratio=1)
    assert page.locator("#examples .misclassified").count()
    assert not [url for url in requests if url.startswith("http")]


@pytest.mark.slow
def test_failed_figure_does_not_affect_other_artifacts(
    store, tmp_path, monkeypatch, capsys, in_process
):
    monkeypatch.setattr(publish.capsules, "plot_filters", lambda _: 1 / 0)
    monkeypatch.setattr("pipeline.training.diagnostics.reconstruct_images", lambda *_: 1 / 0)
    image_directory = write_digits(tmp_path / "images", ("a", "b"))
    overrides = ["model.hidden_capsules=[[4, 4]]", "pictures=true", "train.epochs=1"]
    run = pipeline.train("folder", [*TINY_OVERRIDES, f"data.path={image_directory}", *overrides])
    assert capsys.readouterr().err.count("Could not make") == 1
    assert len(store.list_artifacts(run.run_id, "pictures")) == 9
    pipeline.explore(run.model_uri, "explorer.html")
    assert "Capsule explorer" in (tmp_path / "explorer.html").read_text()


def test_multilabel_outcomes_are_counted_per_class():
    truth = torch.tensor([[1, 0, 0], [1, 0, 0], [1, 1, 0]]).bool()
    predicted = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 0, 1]]).bool()
    outcomes = {
        name: counts.tolist() for name, counts in count_label_outcomes(truth, predicted).items()
    }
    assert outcomes == {
        "true positives": [2, 0, 0],
        "false negatives": [1, 1, 0],
        "false positives": [0, 0, 1],
    }
