from types import MappingProxyType

import pytest
from harness import EXAMPLE_PLUGIN, ROOT
from training_runs import run_fit, run_on_ranks

from pipeline.config.load import load_config
from pipeline.contract import NetworkContract, RoutingContract
from pipeline.training.messages import Attempt
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import TrialFiles

pytestmark = pytest.mark.slow


@pytest.mark.xdist_group("contract")
@pytest.mark.usefixtures("in_process")
class TestRoutings(RoutingContract):
    routings = ("dynamic", "attention", "inverted", "self", "em", "variational", "mine", "scaled")
    plugins = (EXAMPLE_PLUGIN, ROOT / "tests/pipeline/scaled_routing.py")
    overrides = ("model.conv_capsules=[[3,8,3,3]]", "model.shared_weights=true")


@pytest.mark.xdist_group("network_contract")
@pytest.mark.usefixtures("in_process")
class TestPublishedNetworks(NetworkContract):
    overrides = ("sweep.metric=val/loss",)
    recipes = MappingProxyType(
        {
            "matrix-capsules": (
                *("model.conv_channels=8", "model.primary_types=2"),
                "model.conv_capsules=[{types: 2, dim: 16, stride: 3, padding: 0}]",
            ),
            "inverted-cifar10": (
                *("model.resnet_widths=[4,8]", "model.resnet_blocks=[1,1]"),
                "optim.lr=1e-4",  # faster training amplifies the rounding of PyTorch's BatchNorm
                *("model.primary_types=2", "model.conv_capsules=[[2,16,3,2],[2,16,3,2]]"),
            ),
            "deepcaps": (
                *("data.image_size=16", "model.conv_channels=8", "model.class_dim=4"),
                *("model.primary_blocks=[[2,4],[2,4]]", "model.decoder_channels=[4,4]"),
            ),
            "vector-capsules": ("model.unpadded_channels=[4]", "model.branch_channels=[[],[6]]"),
            "folder": (
                *("model.kind=linear", "model.stem=pretrained", "model.feature_dropout=0"),
                *("model.backbone=test_resnet", "model.backbone_weights=random", "optim.name=sgd"),
                "optim.lr=1e-3",
            ),
        }
    )

    @pytest.fixture(scope="class")
    @classmethod
    def metrics_by_case(cls, tmp_path_factory):
        """All recipes train on one pair of Gloo ranks, since a start of Ray for each is slow."""
        return run_on_ranks(train_published_networks, tmp_path_factory.mktemp("ranks"), 2)[0]

    @pytest.fixture
    def two_worker_metrics(self, case, metrics_by_case):
        return min(metrics_by_case[case], key=lambda metrics: metrics["val/loss"])


def train_published_networks(directory, rank, rank_count):
    metrics_by_case = {}
    for case in TestPublishedNetworks.recipes:
        config = load_config(*TestPublishedNetworks._get_arguments(case))
        attempt = Attempt(0, config, TrialFiles(str(directory), case), None, config.train.epochs)
        metrics_by_case[case] = run_fit(attempt, RankContext(1, None, rank, rank_count))
    return metrics_by_case
