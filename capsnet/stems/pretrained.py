"""A stem around a timm model, convolutional or transformer.

images → backbone → pooling → BatchNorm → dropout
"""

import inspect
import json
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from .. import backbones
from ..capsules import Task
from ..layers.batch_norm import BatchNorm

# The `architecture` value for inputs that already are backbone features.
FEATURES_ARCHITECTURE = "features"

# A block's feature maps [B, C, H, W], and a transformer's prefix tokens [B, N, C].
BlockOutput = tuple[Tensor, Tensor | None]


class Pooling(NamedTuple):
    """The values of `model.pool` and `model.feature_depths`."""

    pool: int
    depths: int


class Backbone(nn.Module):
    """Maps images [B, C, H, W] in 0..1 to the feature maps of a timm model. Loads no weights.

    A pretrained model stays in eval mode, with frozen BatchNorm statistics and no dropout, so that
    an image's features do not depend on its batch.

    Args:
        architecture: JSON from `backbones.describe_architecture`.
        image_shape: Channels, height and width.
        pool: The maps are pooled to `pool` × `pool`. 0 keeps the size of the last map.
        depths: The number of maps to concatenate, from evenly spaced blocks up to the last.
        stages: The number of final stages to train, or "all".
        is_pretrained: If false, all of the model trains as an ordinary module.

    Raises:
        ValueError: `architecture` names no timm model, or has an argument that loads weights.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: str,
        image_shape: tuple[int, int, int],
        pool: int,
        depths: int = 1,
        stages: int | str = 0,
        is_pretrained: bool = True,
    ) -> None:
        super().__init__()
        import timm

        spec = json.loads(architecture)
        self.pooling = Pooling(pool, depths)
        self.is_pretrained = is_pretrained
        # A `pretrained*` argument would make timm read a file or URL that a checkpoint names.
        if not timm.is_model(spec["name"]) or any("pretrained" in key for key in spec["args"]):
            raise ValueError(f"timm {timm.__version__} cannot build {architecture}")
        # Later layers get the same initial weights whether or not a pretrained backbone is built.
        with torch.random.fork_rng(devices=(), enabled=is_pretrained):
            self.model: Any = timm.models.model_entrypoint(spec["name"])(False, **spec["args"])
        for name in "mean", "std":  # with three values each, these broadcast grayscale to RGB
            self.register_buffer(name, torch.tensor(spec[name]).view(-1, 1, 1), persistent=False)
        self.model.eval()
        self.has_spatial_output = self._returns_spatial_features(image_shape)
        if is_pretrained:
            self._freeze_stages(stages, image_shape)

    def _freeze_stages(self, stages: int | str, image_shape: tuple[int, int, int]) -> None:
        """Freeze all BatchNorm statistics, and the weights before the last `stages`."""
        for layer in self.model.modules():
            if isinstance(layer, _BatchNorm):
                layer.track_running_stats = False
        trained_weights = self._get_last_stage_weights(stages, image_shape) if stages else []
        self.model.requires_grad_(False)
        for weight in trained_weights:
            weight.requires_grad_()

    @torch.no_grad()
    def _returns_spatial_features(self, image_shape: tuple[int, int, int]) -> bool:
        """Return false if the model outputs several branches, or tokens of an undeclared layout."""
        if hasattr(self.model, "num_prefix_tokens"):
            return True
        features = self.model.forward_features(torch.zeros(1, *image_shape) - self.mean)
        return isinstance(features, Tensor) and features.ndim == 4

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _get_last_stage_weights(
        self, stages: int | str, image_shape: tuple[int, int, int]
    ) -> list[Tensor]:
        """Return the weights of the last `stages`, except unused ones, on which DDP would wait."""
        from timm.models._manipulate import group_with_matcher

        weights = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        total = self(torch.zeros(1, *image_shape)).sum()
        grads = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
        used = (item for item, grad in zip(weights.items(), grads, strict=True) if grad is not None)
        groups = list(group_with_matcher(used, self.model.group_matcher(True), True).values())
        if isinstance(stages, int):
            groups = groups[-stages:]
        return [weight for group in groups for weight in group]

    def train(self, mode: bool = True) -> Self:
        """Keep a pretrained model in eval mode, whatever `mode` is."""
        return self if self.is_pretrained else super().train(mode)

    def forward(self, images: Tensor) -> Tensor:
        if self.training and not self.is_pretrained and len(images) == 1:
            # PyTorch's BatchNorm rejects one value per channel, as in an epoch's last batch.
            return self.forward(torch.cat([images, images]))[:1]
        return self.compute_features(images, [self.pooling])[0]

    def compute_features(self, images: Tensor, poolings: Sequence[Pooling]) -> list[Tensor]:
        """Return the features [B, C, H, W] for each of `poolings`, from one forward pass."""
        images = (images - self.mean) / self.std
        # An empty list selects the model's final features.
        index_lists = [
            []
            if depths == 1 and self.has_spatial_output
            else _select_block_indices(self.model, depths)
            for _, depths in poolings
        ]
        needs_final = not all(index_lists)
        if block_indices := sorted({index for indices in index_lists for index in indices}):
            final_features, blocks = self._run_blocks(images, block_indices, needs_final)
        else:
            final_features, blocks = self.model.forward_features(images), {}
        final = [self._convert_final_features(final_features, images)] if needs_final else []
        return [
            _pool_outputs([blocks[index] for index in indices] or final, pooling.pool)
            for pooling, indices in zip(poolings, index_lists, strict=True)
        ]

    def _convert_final_features(self, features: Tensor, images: Tensor) -> BlockOutput:
        """Convert the `features` that timm returns for `images` to channels-first maps."""
        if features.ndim == 3:
            prefix_count = getattr(self.model, "num_prefix_tokens", 0)
            maps = _reshape_patches(features[:, prefix_count:], images.shape[2:])
            return maps, features[:, :prefix_count]
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        if channels_last or features.shape[1] != self.model.num_features == features.shape[3]:
            features = features.permute(0, 3, 1, 2)
        return features, None

    def _run_blocks(
        self, images: Tensor, indices: list[int], needs_final: bool
    ) -> tuple[Any, dict[int, BlockOutput]]:
        """Return the final features if `needs_final`, and the output of each block in `indices`."""
        extract = self.model.forward_intermediates
        has_tokens = "return_prefix_tokens" in inspect.signature(extract).parameters
        options = {"return_prefix_tokens": True, "norm": True} if has_tokens else {}
        result = extract(images, indices=indices, intermediates_only=not needs_final, **options)
        final_features, outputs = result if needs_final else (None, result)
        blocks = [(output, None) if isinstance(output, Tensor) else output for output in outputs]
        return final_features, dict(zip(indices, blocks, strict=True))


def _pool_outputs(outputs: Sequence[BlockOutput], pool: int) -> Tensor:
    """Pool `outputs` to `pool` × `pool`, or with 0 to the last one's size, and concatenate them."""
    last_maps, _ = outputs[-1]
    rows, columns = last_maps.shape[2:]
    channel_groups = []
    for maps, tokens in outputs:
        pooled = F.adaptive_avg_pool2d(maps, pool or (rows, columns))
        channel_groups.append(pooled)
        if tokens is not None and tokens.shape[1]:  # each position also gets the class token
            class_token = tokens[:, 0, :, None, None]
            channel_groups.append(class_token.expand(-1, -1, *pooled.shape[2:]))
    return torch.cat(channel_groups, 1)


def _select_block_indices(model: Any, depths: int) -> list[int]:
    """Return `depths` evenly spaced block indices: all if there are fewer, none if unsupported."""
    if not hasattr(model, "forward_intermediates"):
        return []
    block_count = len(model.feature_info)
    return sorted({math.ceil(block_count * (index + 1) / depths) - 1 for index in range(depths)})


def _reshape_patches(patches: Tensor, image_size: tuple[int, ...]) -> Tensor:
    """Reshape `patches` [B, N, C] to [B, C, H, W], closest to the image's aspect ratio."""
    patch_count = patches.shape[1]
    estimated_rows = math.sqrt(patch_count * image_size[0] / image_size[1])
    divisors = [number for number in range(1, patch_count + 1) if patch_count % number == 0]
    rows = min(divisors, key=lambda divisor: abs(divisor - estimated_rows))
    return patches.mT.unflatten(2, (rows, -1))


class Pretrained(nn.Module):
    """A `Backbone` followed by BatchNorm and dropout.

    It loads the weights of `backbone`, unless `architecture` is set: then a checkpoint has them.
    With `backbone_weights="random"` it loads none, and the backbone trains from scratch.
    """

    def __init__(
        self,
        task: Task,
        *,
        backbone: str,
        backbone_weights: Literal["pretrained", "random"],
        architecture: str,
        trained_stages: int | Literal["all"],
        pool: int,
        feature_depths: int,
        feature_dropout: float,
    ) -> None:
        super().__init__()
        is_pretrained = backbone_weights == "pretrained"
        self.architecture = architecture or backbones.describe_architecture(
            backbone, task.image_shape, is_pretrained
        )
        self.backbone: Backbone | None = None
        features = torch.zeros(1, *task.image_shape)
        if architecture != FEATURES_ARCHITECTURE:
            self.backbone = Backbone(
                self.architecture,
                task.image_shape,
                pool,
                feature_depths,
                trained_stages,
                is_pretrained,
            )
            if is_pretrained and not architecture and not features.is_meta:
                self.backbone.model.load_state_dict(
                    backbones.fetch_backbone_weights(backbone, self.architecture)
                )
            with torch.no_grad():
                features = self.backbone(features)
            self.backbone.train()
        self.norm = BatchNorm(features.shape[1])
        self.dropout = nn.Dropout(feature_dropout)

    def forward(self, images: Tensor) -> Tensor:
        features = images if self.backbone is None else self.backbone(images)
        maps: Tensor = self.dropout(self.norm(features))
        return maps
