"""The linear head, and timm models that train from scratch."""

import pytest
import torch

from capsnet import CapsNet, CapsNetModule, backbones
from capsnet.checkpoint import load_network

FROM_SCRATCH = {"kind": "linear", "stem": "pretrained", "backbone_weights": "random"}


@pytest.mark.parametrize("pool", [{}, {"pool": 0}, {"pool": 2}])
def test_linear_kind_is_global_pooling_and_a_dense_layer(pool):
    net = CapsNet(classes=3, kind="linear", conv_channels=4, **pool)
    weight, bias, head_weight, head_bias = net.parameters()
    images = torch.rand(2, 1, 28, 28)
    features = torch.conv2d(images, weight, bias).relu().mean((2, 3))
    expected = (features @ head_weight.T + head_bias).softmax(1)
    torch.testing.assert_close(net(images).lengths, expected)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_random_backbone_trains_all_weights_without_a_download(name, monkeypatch):
    monkeypatch.delattr(backbones, "fetch_backbone_weights")
    module = CapsNetModule((3, 32, 32), model=FROM_SCRATCH | {"backbone": name})
    assert all(layer.training for layer in module.net.modules())
    (group,) = module.configure_optimizers().param_groups
    assert group["lr"] == module.optim.lr
    assert sum(weight.requires_grad for weight in group["params"]) == len([*module.parameters()])

    images = torch.rand(4, 3, 32, 32)
    module(images)
    assert module(images[:1]).lengths.isfinite().all()  # the last feature map is 1×1
    buffers = module.net.conv.backbone.named_buffers()
    assert all(buffer.any() for key, buffer in buffers if key.endswith("running_mean"))
    restored = load_network({"hyper_parameters": module.hparams, "state_dict": module.state_dict()})
    torch.testing.assert_close(restored(images), module.eval()(images))


def test_random_backbone_needs_an_architecture_name():
    with pytest.raises(ValueError, match=r"not 'resnet_18'\. Did you mean resnet18"):
        CapsNet(**FROM_SCRATCH, backbone="resnet_18")
