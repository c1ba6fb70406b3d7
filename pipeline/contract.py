"""Integration tests for every network and routing. For a plug-in, subclass `RoutingContract`:

class TestMine(RoutingContract):
    routings = ["mine"]
    plugins = ["my_routing.py"]
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import pipeline
from capsnet.checkpoint import deserialize_checkpoint
from capsnet.recording import RoutingRecorder
from pipeline.config.keys import get_settings
from pipeline.config.load import load_config
from pipeline.config.resolve import apply_params
from pipeline.config.schema import Config
from pipeline.data.load import load_dataset
from pipeline.environment import override_environment, set_environment_defaults
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.sweeps.results import RunResult, SweepResults
from pipeline.training.fit import fit
from pipeline.training.messages import Attempt, Epoch, Message
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import WEIGHTS_SUFFIX, TrialFiles, format_checkpoint_name
from pipeline.visualization import capsules, style
from pipeline.visualization.samples import collect_samples

SMALL_MODEL_OVERRIDES = [
    "model.conv_channels=8",
    "model.primary_types=2",
    "model.decoder_hidden=[16]",
]
SHORT_RUN_OVERRIDES = [
    *("train.precision=fp32", "train.cpus_per_worker=1", "train.gpus_per_worker=0"),
    # 101 images in batches of 50 leave one for the last batch, and so none for a second worker.
    *("data.limit=101", "train.batch_size=50", "train.epochs=2", "pictures=false"),
]


class NetworkContract:
    """Checks two workers, resume, serving and ONNX for each of `recipes`, on the bundled digits.

    `recipes` maps the name of each recipe to overrides that make its network small.
    """

    recipes: Mapping[str, Sequence[str]] = MappingProxyType({})
    plugins: Sequence[str | Path] = ()
    overrides: Sequence[str] = ()  # for every case, such as a plug-in's own settings

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("case", self._get_cases(), scope="class")

    @classmethod
    def _get_cases(cls) -> list[str]:
        return list(cls.recipes)

    @classmethod
    def _get_arguments(cls, case: str, *extra_overrides: str) -> tuple[str, list[str]]:
        """Return the recipe and the overrides of `case`."""
        data = "data.name=digits", "data.validation=0.2"
        return case, cls._get_overrides(*data, *cls.recipes[case], *extra_overrides)

    @classmethod
    def _get_overrides(cls, *extra_overrides: str) -> list[str]:
        files = [str(Path(plugin).absolute()) for plugin in cls.plugins]
        return [*SHORT_RUN_OVERRIDES, f"plugins={files}", *cls.overrides, *extra_overrides]

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def home(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
        """Use a temporary store and a private Ray, regardless of the environment."""
        set_environment_defaults()
        directory = tmp_path_factory.mktemp("contract")
        with override_environment(
            CAPSNET_HOME=str(directory), MLFLOW_TRACKING_URI="", RAY_ADDRESS="local"
        ):
            yield directory

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, case: str) -> RunResult:
        return pipeline.train(*cls._get_arguments(case))

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, run: RunResult) -> Any:
        return pipeline.load(run.run_id, plugins=cls.plugins)

    @pytest.fixture
    def images(self, model: Any) -> np.ndarray:
        return np.random.RandomState(0).rand(3, *model.net.image_shape).astype(np.float32)

    @pytest.fixture
    def two_worker_metrics(self, case: str) -> Mapping[str, float]:
        return pipeline.train(*self._get_arguments(case, "train.workers=2")).metrics

    def test_two_workers_equal_one(
        self, run: RunResult, model: Any, two_worker_metrics: Mapping[str, float]
    ) -> None:
        with RoutingRecorder(1) as recorder:
            model.net(torch.zeros(1, *model.net.image_shape, device=model.device))
        names = recorder.losses | recorder.metrics
        recorded_keys = [key for key in run.metrics if key.partition("/")[2] in names]
        for key in "train/loss", "val/loss", "val/reconstruction_loss", *recorded_keys:
            expected = pytest.approx(run.metrics[key], rel=1e-3, abs=1e-4)
            assert two_worker_metrics[key] == expected, key

    def test_resume_is_exact_and_pbt_can_change_settings(self, case: str, tmp_path: Path) -> None:
        config = load_config(*self._get_arguments(case))
        uninterrupted_files = TrialFiles(str(tmp_path), "uninterrupted")
        resumed_files = TrialFiles(str(tmp_path), "resumed")
        expected = _train_epochs(config, uninterrupted_files, 0, 2)
        _train_epochs(config, resumed_files, 0, 1)
        torch.testing.assert_close(
            _train_epochs(config, resumed_files, 1, 2), expected, rtol=0, atol=0
        )

        # A PBT generation is a resume with mutated settings.
        mutated = {"optim.lr": 2 * config.optim.lr, "model.routing_iterations": 4}
        params = {key: value for key, value in mutated.items() if key in get_settings(config)}
        changed = _train_epochs(apply_params(config, params), resumed_files, 1, 2)
        assert all(weight.isfinite().all() for weight in changed.values())
        assert any(not weight.equal(expected[name]) for name, weight in changed.items())

    def test_registered_model_serves_the_same_scores(
        self, case: str, run: RunResult, model: Any, images: np.ndarray
    ) -> None:
        from mlflow import pyfunc

        from pipeline.tracking import store

        pipeline.register(run.run_id, name=case, plugins=self.plugins)
        with store.open_client():
            served = pyfunc.load_model(f"models:/{case}/1").predict(images)
        np.testing.assert_allclose(served["scores"], model.predict(images)["scores"], atol=1e-5)

    def test_onnx_gives_the_same_scores(
        self, run: RunResult, model: Any, images: np.ndarray, tmp_path: Path
    ) -> None:
        onnxruntime = pytest.importorskip("onnxruntime")
        pipeline.export(run.run_id, tmp_path / "model.onnx", plugins=self.plugins)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        (scores,) = session.run(["scores"], {"images": images})
        np.testing.assert_allclose(scores, model.predict(images)["scores"], atol=1e-3)


class RoutingContract(NetworkContract):
    """Checks each of `routings` in a small network, with the files `plugins` and `overrides`."""

    routings: Sequence[str] = ()

    @classmethod
    def _get_cases(cls) -> list[str]:
        return list(cls.routings)

    @classmethod
    def _get_arguments(cls, case: str, *extra_overrides: str) -> tuple[str, list[str]]:
        return "digits", cls._get_overrides(f"model.routing={case}", *extra_overrides)

    @classmethod
    def _get_overrides(cls, *extra_overrides: str) -> list[str]:
        return [*SMALL_MODEL_OVERRIDES, *super()._get_overrides(*extra_overrides)]

    @pytest.fixture(scope="class")
    @classmethod
    def two_worker_results(cls) -> SweepResults:
        """One sweep over all routings, which starts Ray only once."""
        space = f"sweep.space.model.routing={{choice: {list(cls.routings)}}}"
        grid = "sweep.search=grid", "sweep.scheduler=none", "train.workers=2"
        return pipeline.sweep("digits", cls._get_overrides(space, *grid))

    @pytest.fixture
    def two_worker_metrics(
        self, case: str, two_worker_results: SweepResults
    ) -> Mapping[str, float]:
        trials = {trial.params["model.routing"]: trial for trial in two_worker_results.trials}
        assert trials[case].status == "FINISHED", trials[case].outcome
        return trials[case].metrics

    def test_several_labels_train_or_are_refused(
        self, case: str, images: np.ndarray, tmp_path: Path
    ) -> None:
        labels = np.random.RandomState(0).rand(120, 4) < 0.4
        data = _write_dataset(tmp_path, labels.astype(np.uint8))
        try:
            run = pipeline.train(*self._get_arguments(case, *data))
        except pipeline.InputError as error:
            assert "add up to 1" in str(error)
        else:
            scores = pipeline.load(run.run_id, plugins=self.plugins).predict(images)["scores"]
            assert np.isfinite(run.metrics["val/loss"])
            assert not np.allclose(scores.sum(1), 1), "set scores_add_up_to_one = True"

    def test_couplings_can_be_drawn(self, run: RunResult, model: Any, images: np.ndarray) -> None:
        if (couplings := model.net.compute_couplings(torch.tensor(images))) is None:
            pytest.skip("this routing never calls votes.weighted_sum")
        assert 0 <= run.metrics["val/coupling_entropy"] <= np.log(couplings.shape[2]) + 1e-4
        samples = collect_samples(model, load_own_dataset(model))
        if capsules.trace_first_layer(samples, torch.tensor(images[:1])) is None:
            pytest.skip("the inputs of the first capsule layer have no grid")
        assert capsules.compute_coupling_maps(samples, torch.arange(2)).isfinite().all()
        assert style.render_figure(lambda: capsules.plot_couplings(samples), "png", model.classes)

    def test_fine_tuning_on_other_classes(self, run: RunResult, model: Any, tmp_path: Path) -> None:
        data = _write_dataset(tmp_path, np.arange(120) % 3)
        frozen_overrides = f"train.init_from={run.run_id}", "optim.lr=1e-9", "train.epochs=1"
        tuned = pipeline.train("digits", self._get_overrides(*frozen_overrides, *data))
        net = pipeline.load(tuned.run_id, plugins=self.plugins).net
        assert net.settings == model.net.settings and net.classes == 3
        for (name, new), old in zip(net.named_parameters(), model.net.parameters(), strict=True):
            if name.startswith("routed") and new.shape[1:] == old.shape[1:]:
                expected = old if new.shape == old.shape else old[: len(new)]
                torch.testing.assert_close(new, expected, msg=name)


def _write_dataset(directory: Path, labels: np.ndarray) -> list[str]:
    """Write digits with `labels` to an npz file, and return the overrides that select it."""
    images = (load_digits().images[: len(labels)] * 15).astype(np.uint8)
    np.savez(directory / "data.npz", images=images, labels=labels)
    return ["data.name=folder", f"data.path={directory / 'data.npz'}", "data.image_size=28"]


def _train_epochs(
    config: Config, files: TrialFiles, start: int, end: int
) -> dict[str, torch.Tensor]:
    """Train from the checkpoint of epoch `start` to epoch `end`, and return the weights."""

    def should_continue(message: Message) -> bool:
        return not (isinstance(message, Epoch) and message.number == end)

    attempt = Attempt(
        0, config, files, format_checkpoint_name(start) if start else None, end - start
    )
    fit(attempt, load_dataset(config.data), RankContext(thread_count=1), should_continue)
    content = files.read(format_checkpoint_name(end) + WEIGHTS_SUFFIX)
    return dict(deserialize_checkpoint(content)["state_dict"])
