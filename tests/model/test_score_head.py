"""The score head that each value of `model.class_scores` builds."""

import pytest
import torch

from capsnet import CapsNet


def build_network(routing, class_scores, several_labels=False):
    settings = {"conv_channels": 4, "primary_types": 1, "decoder": "none"}
    with torch.device("meta"):
        return CapsNet(
            several_labels=several_labels, routing=routing, class_scores=class_scores, **settings
        )


@pytest.mark.parametrize(
    ("routing", "class_scores", "expected_keys"),
    [
        ("dynamic", "routing", []),
        ("em", "length", []),
        ("dynamic", "linear", ["1.linear.weight", "1.linear.bias"]),
        ("dynamic", "softmax", []),
        ("em", "softmax", ["1.log_scale"]),
        ("inverted", "softmax", ["1.linear.weight", "1.linear.bias"]),
    ],
)
def test_score_head_state_dict_keys(routing, class_scores, expected_keys):
    net = build_network(routing, class_scores)
    assert [key for key in net.routed.state_dict() if not key.startswith("0.")] == expected_keys
    assert all(module.training for module in net.modules())


@pytest.mark.parametrize("class_scores", ["routing", "softmax"])
def test_normalized_routing_scores_reject_multilabel_data(class_scores):
    with pytest.raises(ValueError, match=r"set model\.class_scores=linear"):
        build_network("self", class_scores, several_labels=True)
