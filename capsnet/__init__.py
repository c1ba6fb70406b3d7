"""CapsNet, from Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017).

Shapes throughout: B images, I input capsules of size D, J output capsules of size O.

Exports are imported lazily, so the settings need no torch and the network needs no Lightning.
Imports inside the package are relative, because a registered model carries a renamed copy of it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capsules import Capsules as Capsules
    from .capsules import length as length
    from .capsules import mask as mask
    from .capsules import squash as squash
    from .decoders.dense import Decoder as Decoder
    from .kernels.backends.selection import get_routing_backend as get_routing_backend
    from .kernels.backends.selection import set_routing_backend as set_routing_backend
    from .layers.convolutional import ConvCapsuleLayer as ConvCapsuleLayer
    from .layers.dense import CapsuleLayer as CapsuleLayer
    from .layers.primary import PrimaryCapsules as PrimaryCapsules
    from .layers.votes import Votes as Votes
    from .losses.margin import margin_loss as margin_loss
    from .losses.reconstruction import reconstruction_loss as reconstruction_loss
    from .losses.spread import spread_loss as spread_loss
    from .module import CapsNetModule as CapsNetModule
    from .network import CapsNet as CapsNet
    from .parts import part as part
    from .recording import RoutingRecorder as RoutingRecorder
    from .routing.attention import attention_routing as attention_routing
    from .routing.dynamic import dynamic_routing as dynamic_routing
    from .routing.em import em_routing as em_routing
    from .routing.inverted import inverted_attention_routing as inverted_attention_routing
    from .routing.self_routing import self_routing as self_routing
    from .routing.variational import variational_routing as variational_routing

_MODULES = {
    "Capsules": "capsules",
    "length": "capsules",
    "mask": "capsules",
    "squash": "capsules",
    "Decoder": "decoders.dense",
    "CapsuleLayer": "layers.dense",
    "PrimaryCapsules": "layers.primary",
    "Votes": "layers.votes",
    "margin_loss": "losses.margin",
    "reconstruction_loss": "losses.reconstruction",
    "CapsNetModule": "module",
    "CapsNet": "network",
    "part": "parts",
    "RoutingRecorder": "recording",
    "dynamic_routing": "routing.dynamic",
    "ConvCapsuleLayer": "layers.convolutional",
    "spread_loss": "losses.spread",
    "attention_routing": "routing.attention",
    "em_routing": "routing.em",
    "inverted_attention_routing": "routing.inverted",
    "self_routing": "routing.self_routing",
    "variational_routing": "routing.variational",
    "get_routing_backend": "kernels.backends.selection",
    "set_routing_backend": "kernels.backends.selection",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
