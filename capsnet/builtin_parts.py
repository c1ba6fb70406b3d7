"""The settings and defaults of the built-in parts. Imports no torch.

Each declaration is a signature, which is read as that of a user's `@part` is. It names its
implementation, which is imported on first use and receives every setting as a keyword argument.
docs/configuration.md gives the meaning of each setting.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from .conv_capsule_settings import ConvCapsuleEntries
from .slots import Part, read_settings
from .validation import Format, Fraction, NonNegative, NonNegativeInt, Positive, Rule, Size

BUILTIN_PARTS: dict[tuple[str, str], Part] = {}

BlockShapes = Annotated[
    tuple[tuple[Size, Size], ...],
    Format("a list of [types, dim], each at least 1, as in [[32,4],[32,8]]"),
]
ChannelCounts = Annotated[tuple[Size, ...], Rule(len, "a list of one channel count or more")]
BranchChannels = Annotated[
    tuple[tuple[Size, ...], ...],
    Rule(len, "a list of one branch or more"),
    Format("one or more lists of channel counts, as in [[],[80,96]]"),
]
StageCount = Annotated[NonNegativeInt | Literal["all"], Format("an integer from 0, or all")]
HiddenCapsuleShapes = Annotated[
    tuple[tuple[Size, Size], ...],
    Format("a list of [count, dim], each at least 1, as in [[32,8]]"),
]


def declare_part(
    slot: str,
    name: str,
    implementation: str = "builtin_parts:return_none",
    *,
    defaults: Mapping[str, Any] | None = None,
    uses: tuple[str, ...] = (),
    rule: Rule | None = None,
) -> Callable[[Callable[..., None]], Part]:
    """Like `parts.part`, for an `implementation` given as "module:name" within this package."""

    def register_part(signature: Callable[..., None]) -> Part:
        settings = read_settings(signature)
        part = Part(slot, name, implementation, settings, defaults or {}, uses, rule)
        BUILTIN_PARTS[slot, name] = part
        return part

    return register_part


def return_none(*_: Any) -> None:
    """The implementation of a part that builds no module."""


def return_input(values: Any) -> Any:
    """The identity function, which implements the augmentation `none` and the pose `linear`."""
    return values


# Kinds


@declare_part("kind", "capsnet")
def capsnet_kind() -> None:
    """The default of each slot: the network of Sabour, Frosst and Hinton."""


@declare_part(
    "kind",
    "cnn",
    defaults={
        "model.primary": "plain",
        "model.layers": "mlp",
        "model.decoder": "none",
        "loss.name": "cross_entropy",
    },
)
def cnn_kind() -> None:
    """The same convolutions, with pooling and dense layers instead of capsules."""


@declare_part(
    "kind",
    "linear",
    defaults={
        "model.pool": 1,
        "model.primary": "features",
        "model.layers": "linear",
        "model.decoder": "none",
        "loss.name": "cross_entropy",
    },
)
def linear_kind() -> None:
    """Global average pooling and a linear head on the stem."""


# Stems


@declare_part(
    "stem",
    "deep",
    "stems.deep:build_deep_stem",
    defaults={"model.primary_types": 8, "model.primary_kernel": 3, "model.primary_stride": 1},
)
def deep_stem(
    *,
    conv_channels: Size = 128,
    conv_kernel: Size = 3,
    conv_stride: Size = 1,
    deep_strides: tuple[Size, ...] = (2, 1, 2, 1),
) -> None:
    """Several convolutions with batch normalization."""


@declare_part(
    "stem",
    "efficient",
    "stems.efficient:build_efficient_stem",
    defaults={
        "model.primary_types": 16,
        "model.primary_stride": 1,
        "model.primary_depthwise": True,
    },
)
def efficient_stem() -> None:
    """The stem of Efficient-CapsNet."""


@declare_part("stem", "normalized", "stems.normalized:build_normalized_stem")
def normalized_stem(
    *, conv_channels: Size = 128, conv_kernel: Size = 3, conv_stride: Size = 1
) -> None:
    """One padded convolution with a ReLU, followed by batch normalization."""


@declare_part("stem", "paper", "stems.paper:build_paper_stem")
def paper_stem(*, conv_channels: Size = 256, conv_kernel: Size = 9, conv_stride: Size = 1) -> None:
    """One convolution with a ReLU."""


@declare_part(
    "stem",
    "pretrained",
    "stems.pretrained:Pretrained",
    defaults={
        "model.primary_types": 16,
        "model.primary_kernel": 1,
        "model.primary_stride": 1,
        "model.decoder": "none",
        "loss.reconstruction_values": 784,
    },
)
def pretrained_stem(
    *,
    backbone: str = "vit_small_patch14_dinov2.lvd142m",
    backbone_weights: Literal["pretrained", "random"] = "pretrained",
    architecture: str = "",
    trained_stages: StageCount = 0,
    pool: NonNegativeInt = 4,
    feature_depths: Size = 1,
    feature_dropout: Fraction = 0.3,
) -> None:
    """A timm backbone."""


@declare_part(
    "stem",
    "resnet",
    "stems.resnet:build_resnet_stem",
    defaults={"model.primary_types": 8, "model.primary_kernel": 3, "model.primary_stride": 1},
    rule=Rule(
        lambda settings: (
            len(settings["resnet_widths"])
            == len(settings["resnet_blocks"])
            == len(settings["resnet_strides"])
        ),
        "resnet_widths, resnet_blocks and resnet_strides of equal length",
    ),
)
def resnet_stem(
    *,
    conv_kernel: Size = 3,
    conv_stride: Size = 1,
    resnet_widths: ChannelCounts = (16, 32, 64),
    resnet_blocks: tuple[Size, ...] = (3, 3, 3),
    resnet_strides: tuple[Size, ...] = (1, 2, 2),
) -> None:
    """Stages of residual blocks, by default those of ResNet-20."""


@declare_part("stem", "unpadded", "stems.unpadded:build_unpadded_stem")
def unpadded_stem(*, unpadded_channels: ChannelCounts = (32, 48, 64)) -> None:
    """Unpadded 3×3 convolutions, with batch normalization that learns no scale."""


# Primary capsules


@declare_part("primary", "features", "layers.plain:FeaturePrimary")
def features_primary() -> None:
    """The stem's feature maps, unchanged."""


@declare_part("primary", "layer_norm", "layers.layer_norm_primary:LayerNormPrimary")
def layer_norm_primary(
    *,
    primary_types: Size = 32,
    primary_dim: Size = 8,
    primary_kernel: Size = 9,
    primary_stride: Size = 2,
) -> None:
    """A convolution without bias, and a layer normalization with a learned scale and shift."""


@declare_part("primary", "plain", "layers.plain:PlainPrimary")
def plain_primary(
    *,
    primary_types: Size = 32,
    primary_dim: Size = 8,
    primary_kernel: Size = 9,
    primary_stride: Size = 2,
) -> None:
    """The convolution of the primary capsules, without capsules."""


@declare_part("primary", "capsules", "layers.primary:Primary")
def capsules_primary(
    *,
    primary_types: Size = 32,
    primary_dim: Size = 8,
    primary_kernel: Size = 9,
    primary_stride: Size = 2,
    primary_scale: Positive = 1.0,
    primary_depthwise: bool = False,
    primary_pose: Literal["squash", "exponential_squash", "layer_norm", "linear"] = "squash",
    primary_activation: Literal["length", "sigmoid"] = "length",
) -> None:
    """A convolution whose channels are grouped into capsules."""


@declare_part(
    "primary",
    "residual",
    "layers.residual:ResidualPrimary",
    rule=Rule(
        lambda settings: (
            (count := settings["primary_outputs"]) <= len(settings["primary_blocks"])
            and len({dim for _, dim in settings["primary_blocks"][-count:]}) == 1
        ),
        "primary_blocks that end in primary_outputs blocks of one dim",
    ),
)
def residual_primary(
    *,
    primary_blocks: BlockShapes = ((32, 4), (32, 8), (32, 8), (32, 8)),
    primary_outputs: Size = 2,
    primary_routing: Literal["authors", "per_capsule", "none"] = "authors",
    primary_iterations: Size = 3,
) -> None:
    """The residual capsule blocks of DeepCaps, with 3-D routing in the last."""


# Layers


@declare_part(
    "layers",
    "homogeneous",
    "layers.homogeneous:HomogeneousBranches",
    defaults={"model.decoder": "none", "loss.name": "cross_entropy"},
)
def homogeneous_layers(
    *, branch_channels: BranchChannels = ((), (80, 96, 112), (128, 144, 160))
) -> None:
    """Branches of homogeneous vector capsules along a chain of convolutions, without routing."""


@declare_part("layers", "linear", "layers.plain:LinearHead")
def linear_layers() -> None:
    """The mean over all positions, and one dense layer."""


@declare_part("layers", "mlp", "layers.plain:PooledMlp")
def mlp_layers(*, cnn_hidden: Size = 640) -> None:
    """Pooling and dense layers, by default with about as many weights as the paper's capsules."""


@declare_part("layers", "dense", "layers.stack:build_capsule_layers", uses=("routing",))
def dense_layers(
    *,
    conv_capsules: ConvCapsuleEntries = (),
    hidden_capsules: HiddenCapsuleShapes = (),
    class_dim: Size = 16,
    class_scores: Literal["routing", "length", "linear", "softmax"] = "routing",
    shared_weights: bool = False,
    matrix_poses: bool = False,
    coordinate_addition: bool = False,
    vote_gain: Positive | None = None,
) -> None:
    """Convolutional and fully connected capsule layers, and a score head."""


# The same layers and settings, with all layers iterating together.
BUILTIN_PARTS["layers", "concurrent"] = replace(
    dense_layers,
    name="concurrent",
    implementation="layers.concurrent:build_concurrent_layers",
    defaults={"model.routing": "inverted"},
)


# Routings


@declare_part(
    "routing",
    "attention",
    "routing.attention:AttentionRouting",
    defaults={"model.primary_pose": "exponential_squash", "model.vote_gain": 0.1},
)
def attention_routing() -> None:
    """Self-attention routing."""


@declare_part("routing", "dynamic", "routing.dynamic:DynamicRouting")
def dynamic_routing(
    *,
    routing_iterations: Size = 3,
    routing_gradient: Literal["last", "all"] = "last",
    routing_bias: bool = False,
    routing_leak: bool = False,
    routing_scale: Positive = 1.0,
) -> None:
    """Routing by agreement."""


@declare_part(
    "routing",
    "em",
    "routing.em:EmRouting",
    defaults={
        "model.primary_pose": "linear",
        "model.primary_activation": "sigmoid",
        "model.vote_gain": 1.0,
        "loss.name": "spread",
    },
)
def em_routing(*, routing_iterations: Size = 2, inverse_temperature: Positive = 0.01) -> None:
    """Expectation-maximization routing.

    The default is 2 iterations: a third makes the couplings nearly one-hot, which slows training.
    """


@declare_part(
    "routing",
    "inverted",
    "routing.inverted:InvertedRouting",
    defaults={
        "model.primary_pose": "layer_norm",
        "model.class_scores": "linear",
        "model.vote_gain": 1.0,
        "loss.name": "cross_entropy",
    },
)
def inverted_routing(*, routing_iterations: Size = 2) -> None:
    """Inverted dot-product attention routing."""


@declare_part(
    "routing",
    "self",
    "routing.self_routing:SelfRouting",
    defaults={
        "model.primary_pose": "layer_norm",
        "model.primary_activation": "sigmoid",
        "model.vote_gain": 1.0,
        "loss.name": "cross_entropy",
    },
)
def self_routing(*, gate_scale: Positive = 20.0) -> None:
    """Self-routing, with a learned gate for each input capsule."""


@declare_part(
    "routing",
    "variational",
    "routing.variational:VariationalRouting",
    defaults={
        "model.primary_activation": "sigmoid",
        "model.vote_gain": 0.1,
        "loss.name": "cross_entropy",
    },
)
def variational_routing(*, routing_iterations: Size = 3) -> None:
    """Variational Bayes routing."""


# Decoders


@declare_part(
    "decoder",
    "class_independent",
    "decoders.class_independent:ClassIndependentDecoder",
    defaults={"loss.reconstruction_values": 784},
)
def class_independent_decoder(*, decoder_channels: ChannelCounts = (64, 32, 16, 8)) -> None:
    """The decoder of DeepCaps, which has the same weights for every class."""


@declare_part(
    "decoder",
    "conv",
    "decoders.conv:build_conv_decoder",
    defaults={"loss.reconstruction_values": 784},
)
def conv_decoder(*, decoder_channels: ChannelCounts = (64, 32, 16, 8)) -> None:
    """A convolutional decoder."""


@declare_part("decoder", "dense", "decoders.dense:build_dense_decoder")
def dense_decoder(*, decoder_hidden: tuple[Size, ...] = (512, 1024)) -> None:
    """A fully connected decoder."""


@declare_part("decoder", "none")
def no_decoder() -> None:
    """No reconstruction."""


# Initializations


@declare_part("init", "glorot", "initialization:apply_glorot_init")
def glorot_init() -> None:
    """The initialization of the Keras port."""


@declare_part("init", "authors", "initialization:apply_authors_init")
def authors_init(*, primary_scale: Positive = 1.0) -> None:
    """The initialization of the authors' TensorFlow code."""


# Losses


@declare_part("loss", "cross_entropy", "losses.cross_entropy:compute_cross_entropy")
def cross_entropy_loss() -> None:
    """Cross-entropy on the logits of the class scores."""


@declare_part(
    "loss",
    "margin",
    "losses.margin:compute_margin_losses",
    rule=Rule(
        lambda settings: settings["absent_margin"] < settings["present_margin"] <= 1,
        "a present_margin above its absent_margin and at most 1",
    ),
)
def margin_loss(
    *,
    present_margin: NonNegative = 0.9,
    absent_margin: NonNegative = 0.1,
    absent_weight: NonNegative = 0.5,
) -> None:
    """The margin loss of Sabour, Frosst and Hinton."""


@declare_part("loss", "spread", "losses.spread:compute_spread_losses")
def spread_loss(*, first_margin: NonNegative = 0.2, last_margin: NonNegative = 0.9) -> None:
    """The spread loss of matrix capsules."""


# Augmentations and metrics


@declare_part("augmentation", "none", "builtin_parts:return_input")
def no_augmentation() -> None:
    """No custom augmentation."""


@declare_part("metric", "auc", "metrics.auc:compute_auc")
def auc_metric() -> None:
    """The area under the ROC curve."""


@declare_part("metric", "f1", "metrics.f1:compute_f1")
def f1_metric() -> None:
    """The macro-averaged F1 score."""
