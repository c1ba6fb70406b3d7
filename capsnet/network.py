"""The network, assembled from the selected parts:

images → stem → primary capsules → capsule layers → class capsules → decoder

Shapes: B images [C, H, W], I primary capsules of size D, J classes with capsules of size O.
"""

from copy import deepcopy
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from .capsules import Capsules, Task, mask
from .couplings import LayerTrace, trace_layer
from .kernels.convolution import run_stem_and_primary
from .layers.crop import CenterCrop
from .layers.dense import CapsuleLayer
from .settings import PartSelection, flatten_sections
from .stems.pretrained import Backbone, Pretrained
from .validation import Format, Size, validate_value

MAX_PROBED_SIDE = 256
DEFAULT_IMAGE_SHAPE = 1, 28, 28
DEFAULT_CLASS_COUNT = 10

ImageShape = Annotated[tuple[Size, Size, Size], Format("(channels, height, width), each from 1")]


class NetworkOutput(NamedTuple):
    """The result of `CapsNet.forward`."""

    capsules: Tensor  # [B, J, O]
    lengths: Tensor  # [B, J], each class's score


class CapsNet(nn.Module):
    """A capsule network. With the defaults, it is that of Sabour, Frosst and Hinton (2017).

    Args:
        image_shape: Channels, height and width.
        classes: The number of classes.
        several_labels: Whether an image may have more or fewer than one label.
        settings: Named as under `model.` in a config.

    Raises:
        ValueError: A setting is invalid, or the images are too small for the kernels.
    """

    def __init__(
        self,
        image_shape: tuple[int, int, int] = DEFAULT_IMAGE_SHAPE,
        classes: int = DEFAULT_CLASS_COUNT,
        several_labels: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.image_shape: tuple[int, int, int] = validate_value(
            "image_shape", image_shape, ImageShape
        )
        self.classes: int = validate_value("classes", classes, Size)
        self.task = task = Task(self.image_shape, self.classes, several_labels)
        selection = PartSelection(flatten_sections(model=settings))
        self.settings = selection.get_section("model")
        routing = {}
        for part in selection.parts:
            if part.slot == "routing":
                routing = {"routing": part.name, **selection.get_part_settings(part)}

        # Each part is sized from the previous part's output for an all-zero image.
        self.conv = _build_stem(selection, task)
        if isinstance(self.conv, Pretrained):
            self.settings["architecture"] = self.conv.architecture
        try:
            features = _run_in_eval_mode(self.conv, torch.zeros(1, *image_shape))
            self.primary = selection.bind_part("primary")(features.shape[1])
            primary = _run_in_eval_mode(self.primary, features)
        except RuntimeError as error:
            side = self.settings["pool"]
            if side:
                raise ValueError(
                    f"{error}. Check that model.primary_kernel is at most model.pool ({side})."
                ) from error
            if side := self.settings["center_crop"]:
                raise ValueError(
                    f"{error}. Check that the kernels fit model.center_crop ({side})."
                ) from error
            _check_image_size(selection, task)
            raise
        self.grid: tuple[int, int] | None = primary.grid
        self.routed = selection.bind_part("layers")(primary, task, routing)
        pose, activation, *_ = _run_in_eval_mode(self.routed, primary)
        self._scores_are_lengths = activation is None
        # A CNN's pose is only its logit.
        self.has_class_capsules: bool = pose.shape[2] > 1 or bool(self.capsule_layers)
        self.decoder: nn.Module | None = selection.bind_part("decoder")(pose[0].numel(), task)
        # The init part may overwrite any layer, so the backbone's weights are restored after it.
        backbone_state = {} if self.backbone is None else deepcopy(self.backbone.state_dict())
        selection.bind_part("init")(self)
        if self.backbone is not None:
            self.backbone.load_state_dict(backbone_state)

    @property
    def backbone(self) -> Backbone | None:
        """The timm model of the stem, if there is one and its weights are pretrained."""
        backbone = self.conv.backbone if isinstance(self.conv, Pretrained) else None
        return backbone if backbone is not None and backbone.is_pretrained else None

    def forward(self, images: Tensor) -> NetworkOutput:
        """Return the class capsules and their scores for `images` [B, C, H, W] in 0..1."""
        classes = self.compute_class_capsules(images)
        return NetworkOutput(classes.pose, classes.scores)

    def compute_class_capsules(self, images: Tensor) -> Capsules:
        """Return the class capsules [B, J, O] of `images`, with any activations and logits."""
        capsules: Capsules = self.routed(self.compute_primary_capsules(images))
        return capsules

    def compute_primary_capsules(self, images: Tensor) -> Capsules:
        """Return the primary capsules [B, I, D]. Raise ValueError for a wrong image shape."""
        self._check_image_shape(images)
        capsules: Capsules = run_stem_and_primary(images, self.conv, self.primary)
        return capsules

    def _check_image_shape(self, images: Tensor) -> None:
        if images.shape[1:] != self.image_shape:
            raise ValueError(
                f"expected images of shape [N, {', '.join(map(str, self.image_shape))}], "
                f"not {list(images.shape)}"
            )

    def reconstruct(self, capsules: Tensor, labels: Tensor | None = None) -> Tensor:
        """Decode `capsules` [B, J, O] to images [B, C, H, W].

        `labels` select the capsules, as class indices [B] or multi-hot rows [B, J]. The default is
        the longest capsule.

        Raises:
            ValueError: There is no decoder, or `labels` is None and the scores are not lengths.
        """
        if self.decoder is None:
            raise ValueError(
                "This model has no decoder (model.decoder=none), so it cannot reconstruct images."
            )
        if labels is None and not self._scores_are_lengths:
            raise ValueError(
                "This model's scores are not lengths, so `labels` must select the capsules: "
                "reconstruct(out.capsules, out.lengths.argmax(1))."
            )
        images: Tensor = self.decoder(mask(capsules, labels))
        return images

    @property
    def capsule_layers(self) -> list[CapsuleLayer]:
        """The layers that route, from the input to the output."""
        return [layer for layer in self.routed.modules() if isinstance(layer, CapsuleLayer)]

    @torch.no_grad()
    def trace_routing(self, images: Tensor, layer_index: int = 0) -> LayerTrace | None:
        """Return the last call of `capsule_layers[layer_index]`, or None if it has no couplings.

        Raises:
            IndexError: The network has capsule layers, but none at `layer_index`.
        """
        layers = self.capsule_layers
        if not layers:
            return None
        if not -len(layers) <= layer_index < len(layers):
            raise IndexError(
                f"layer_index={layer_index} is out of range for {len(layers)} capsule layers"
            )
        return trace_layer(layers[layer_index], lambda: self.compute_class_capsules(images))

    def compute_couplings(self, images: Tensor, layer_index: int = 0) -> Tensor | None:
        """Return the couplings [T, B, J, I] of a capsule layer's T weighted sums, or None.

        They are clipped and normalized to fractions, so that each input's sum over J is at most 1.
        `layer_index` selects the layer as in `trace_routing`; the default is the first.
        """
        trace = self.trace_routing(images, layer_index)
        return None if trace is None else trace.couplings


def _build_stem(selection: PartSelection, task: Task) -> Any:
    channels, height, width = task.image_shape
    if crop_side := selection.values["model.center_crop"]:
        task = task._replace(image_shape=(channels, crop_side, crop_side))
    stem = selection.bind_part("stem")(task)
    if crop_side:
        if isinstance(stem, Pretrained):
            raise ValueError("model.center_crop is not supported with model.stem=pretrained")
        stem = nn.Sequential(CenterCrop(crop_side, height, width), stem)
    pooled_side = selection.values["model.pool"]
    # A pretrained stem pools internally, before its features are cached.
    if not pooled_side or isinstance(stem, Pretrained):
        return stem
    return nn.Sequential(stem, nn.AdaptiveAvgPool2d(pooled_side))


@torch.no_grad()
def _run_in_eval_mode(layer: nn.Module, inputs: Any) -> Any:
    """Return `layer(inputs)` without updating its statistics or changing its training mode."""
    modes = {module: module.training for module in layer.modules()}
    outputs = layer.eval()(inputs)
    for module, is_training in modes.items():
        module.training = is_training
    return outputs


def _check_image_size(selection: PartSelection, task: Task) -> None:
    """Raise ValueError with the minimum size if the network works only with larger images."""
    channels, height, width = task.image_shape

    def supports_side(side: int) -> bool:
        shape = channels, max(height, side), max(width, side)
        try:
            with torch.device("meta"):
                stem = _build_stem(selection, task._replace(image_shape=shape))
                features = _run_in_eval_mode(stem, torch.zeros(1, *shape))
                primary = selection.bind_part("primary")(features.shape[1])
                return bool(_run_in_eval_mode(primary, features).pose.numel())
        except RuntimeError:
            return False

    if supports_side(0):  # the actual image size
        return
    larger_sides = range(min(height, width) + 1, MAX_PROBED_SIDE)
    min_side = next(filter(supports_side, larger_sides), None)
    if min_side:
        raise ValueError(
            f"{height}×{width} images are too small: these kernels need at least "
            f"{min_side}×{min_side}. "
            "Enlarge the images, or lower model.conv_kernel or model.primary_kernel"
        ) from None
