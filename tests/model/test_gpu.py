"""Tests of the model that need a GPU, and neither Ray nor MLflow. `make gpu` runs them."""

import copy
import runpy
from pathlib import Path

import oracle
import pytest
import torch
from pytorch_lightning import Trainer
from tiny_backbones import MODELS, save_backbone

from benchmarks.formulas import METHODS, create_routing_arguments
from capsnet import CapsNet, CapsNetModule
from capsnet.module import ReplayedModule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LINEAR_DECAY = {"lr": 3e-4, "schedule": "linear", "weight_decay": 0.1}  # changes at each step
ADAM = {"optim": LINEAR_DECAY}
MUON = {"model": {"stem": "deep"}, "optim": LINEAR_DECAY | {"name": "muon", "muon_routing": True}}


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def make_batch(size=100, image_shape=(1, 28, 28)):
    return torch.rand(size, *image_shape, device="cuda"), torch.arange(size, device="cuda") % 10


def disable_tf32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 2e-2)])
def test_gpu_output_matches_oracle(bf16, tolerance):
    net = CapsNet().cuda()
    images, _ = make_batch()
    expected = oracle.compute_class_capsules(copy.deepcopy(net).double(), images.double())
    with disable_tf32(), torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        assert oracle.compute_relative_error(net(images).capsules, expected) < tolerance


@pytest.mark.parametrize("settings", [ADAM, MUON])
def test_training_step_never_synchronizes(settings):
    module = CapsNetModule(**settings).cuda()
    batch = make_batch()
    optimizer = module.configure_optimizers()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            loss = module.training_step(batch)
        loss.backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("method", METHODS)
def test_routing_matches_reference_formula(method):
    inputs = create_routing_arguments(method, (8, 300, 8, 10, 16), device="cuda")
    outputs = []
    for function in METHODS[method]:
        results = function(**inputs)
        pose = results[0] if isinstance(results, tuple) else results
        outputs.append([pose, *torch.autograd.grad(pose.sin().sum(), inputs["weight"])])
    assert max(map(oracle.compute_relative_error, *outputs)) < 1e-3


def fit_module(module, data, epochs=2, checkpoint=None, **options):
    options |= {"devices": 1, "logger": False, "enable_checkpointing": False}
    trainer = Trainer(max_epochs=epochs, enable_progress_bar=False, **options)
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=checkpoint)
    return trainer


def flatten_weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def assert_training_matches_eager_mode(graphed, settings):
    data = [make_batch(size, graphed.net.image_shape) for size in [100] * 6 + [37]]
    eager = CapsNetModule(**settings)
    graphed.load_state_dict(eager.state_dict())
    initial_weights = flatten_weights(eager)
    with disable_tf32():
        assert fit_module(eager, data).global_step == fit_module(graphed, data).global_step == 14
    assert graphed.scores == pytest.approx(eager.scores, rel=1e-2, abs=1e-2)
    updates = [flatten_weights(module) - initial_weights for module in (graphed, eager)]
    assert oracle.compute_relative_error(*updates) < 0.05


@pytest.mark.parametrize(
    ("module_class", "mode", "settings"),
    [
        (CapsNetModule, "reduce-overhead", ADAM),
        (ReplayedModule, "default", ADAM),
        (ReplayedModule, None, ADAM),
        (ReplayedModule, None, MUON),
        (ReplayedModule, None, {"optim": {"name": "sgd", "schedule": "step", "clip_norm": 0.1}}),
        *(
            (ReplayedModule, None, ADAM | {"model": {"routing": name}})
            for name in list(METHODS)[1:]
        ),
    ],
)
def test_cuda_graph_training_matches_eager_mode(module_class, mode, settings):
    graphed = module_class(**settings)
    if mode:
        graphed.compile_training(mode=mode)
    assert_training_matches_eager_mode(graphed, settings)


@pytest.mark.parametrize("mode", [None, "default"])
def test_added_losses_replay_in_cuda_graph(mode):
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/my_regularizer.py"))
    model = {"routing": "sparse", "entropy_weight": 1.0, "conv_channels": 32, "primary_types": 4}
    settings = ADAM | {"model": model | {"routing_scale": 1.0, "conv_capsules": [[4, 8, 3, 2]]}}
    graphed = ReplayedModule(**settings)
    if mode:
        graphed.compile_training(mode=mode)
    assert_training_matches_eager_mode(graphed, settings)
    assert graphed.scores["train/entropy_loss"] > 0 and graphed.scores["train/max_coupling"] > 0.1


@pytest.mark.parametrize("method", METHODS)
def test_routing_learns_in_bf16_cuda_graph(method):
    """With a convolutional capsule layer, and one batch that the network can memorize."""
    model = {"routing": method, "conv_channels": 32, "primary_types": 8}
    if method == "dynamic":  # from its default initialization, two layers do not learn in time
        model["vote_gain"] = 1
    module = ReplayedModule(model=model | {"conv_capsules": [[8, 8, 3, 2]]}, optim={"lr": 3e-3})
    batch = make_batch(10)
    fit_module(module, [batch] * 60, epochs=3, precision="bf16-mixed")
    assert module.scores["train/accuracy"] > 0.5


def make_pretrained_settings(directory, kind, trained_stages):
    model = {"stem": "pretrained", "backbone": str(save_backbone(directory, kind)), "pool": 2}
    model |= {"trained_stages": trained_stages, "feature_dropout": 0}
    return ADAM | {"image_shape": (3, 32, 32), "model": model}


@pytest.mark.parametrize("kind", MODELS)
def test_pretrained_stem_matches_cpu(kind, tmp_path):
    module = CapsNetModule(**make_pretrained_settings(tmp_path, kind, 0)).eval()
    images, _ = make_batch(8, module.net.image_shape)
    expected = module(images.cpu()).capsules
    with disable_tf32():
        assert oracle.compute_relative_error(module.cuda()(images).capsules.cpu(), expected) < 1e-4


@pytest.mark.parametrize(("kind", "trained_stages"), [("resnet", 0), ("resnet", 1), ("vit", 1)])
def test_pretrained_stem_trains_in_cuda_graph(kind, trained_stages, tmp_path):
    settings = make_pretrained_settings(tmp_path, kind, trained_stages)
    assert_training_matches_eager_mode(ReplayedModule(**settings), settings)


@pytest.mark.parametrize("settings", [ADAM, MUON])
def test_checkpoint_resumes_across_gpu_and_cpu(settings, tmp_path):
    data = [make_batch(8) for _ in range(5)]
    path = tmp_path / "model.ckpt"
    fit_module(ReplayedModule(**settings), data, 1, precision="bf16-mixed").save_checkpoint(path)
    fit_module(CapsNetModule(**settings), data, 2, path, accelerator="cpu").save_checkpoint(path)
    trainer = fit_module(ReplayedModule(**settings), data, 3, path, precision="bf16-mixed")
    assert trainer.global_step == 15
    assert max(state["step"].item() for state in trainer.optimizers[0].state.values()) == 15
    assert flatten_weights(trainer.lightning_module).isfinite().all()
