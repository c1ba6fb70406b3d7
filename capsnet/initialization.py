"""Weight initialization schemes for an entire network. `model.init` selects one."""

from torch import nn

from .layers.dense import CapsuleLayer

STACK_GAIN = 3.0


def apply_glorot_init(net: nn.Module) -> None:
    """Keep each layer's initialization, which for built-in layers is Keras's Glorot-uniform."""
    _resample_stacked_layers(net, STACK_GAIN)


def apply_authors_init(net: nn.Module, *, primary_scale: float) -> None:
    """Use normals truncated at 2σ, with σ = 0.1 (0.05 in the first layer), and biases of 0.1."""
    layer_types = nn.Conv2d, nn.Linear, CapsuleLayer
    layers = (module for module in net.modules() if isinstance(module, layer_types))
    for index, layer in enumerate(layers):
        std = 0.1 if index else 0.05
        nn.init.trunc_normal_(layer.weight, 0, std, -2 * std, 2 * std)
        for name, weight in layer.named_parameters():
            if name.endswith("bias"):
                nn.init.constant_(weight, 0.1)
    # Unless `primary_scale` is small, these primary capsules have an initial length near 1.
    _resample_stacked_layers(net, 1 if primary_scale > 0.25 else STACK_GAIN)


def _resample_stacked_layers(net: nn.Module, gain: float) -> None:
    """If `net` has several capsule layers, resample those without a `vote_gain` with `gain`.

    `squash` squares a short length, so with small weights the signal vanishes over several layers.
    """
    layers = [module for module in net.modules() if isinstance(module, CapsuleLayer)]
    if len(layers) < 2:
        return
    for layer in layers:
        if not layer.vote_gain:
            layer.resample_weight(gain)
