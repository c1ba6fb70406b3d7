"""Several trained networks of one architecture, whose scores are averaged.

Shapes: M members, B images, J classes, O values in one member's class capsule.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .capsules import Capsules
from .checkpoint import BACKBONE_KEY_PREFIX, MEMBERS_KEY, get_network_weights, load_network
from .layers.dense import CapsuleLayer
from .network import CapsNet
from .stems.pretrained import Backbone


class Ensemble(CapsNet):
    """Has the inference interface of `CapsNet`, and is differentiable through all `members`.

    Each member has its own capsule space, so the poses are concatenated to [B, J, M * O].

    Args:
        members: Networks with equal settings.
        backbone: A backbone that they share. It runs once, and `members` take its features.
    """

    def __init__(self, members: Sequence[CapsNet], backbone: Backbone | None = None) -> None:
        nn.Module.__init__(self)  # the members have all the layers that `CapsNet` would build
        # The public attributes, such as `task` and `settings`, are equal in all members.
        vars(self).update({key: item for key, item in vars(members[0]).items() if key[0] != "_"})
        if backbone is not None:
            self.image_shape = self.task.image_shape
        self.members: Any = nn.ModuleList(members)
        self.shared_backbone = backbone
        decoders = [member.decoder for member in members if member.decoder is not None]
        self.decoder = nn.ModuleList(decoders) if decoders else None

    @property
    def backbone(self) -> Backbone | None:
        """The shared backbone. It is None if each member has its own."""
        return self.shared_backbone

    @property
    def capsule_layers(self) -> list[CapsuleLayer]:
        """The layers that route, member by member."""
        return [layer for member in self.members for layer in member.capsule_layers]

    def compute_class_capsules(self, images: Tensor) -> Capsules:
        """Return the concatenated poses and the mean scores, with logits if members have them."""
        self._check_image_shape(images)  # a backbone would accept any size
        inputs = images if self.backbone is None else self.backbone(images)
        outputs = [member.compute_class_capsules(inputs) for member in self.members]
        poses = torch.cat([output.pose for output in outputs], 2)
        scores = torch.stack([output.scores for output in outputs])
        if outputs[0].logits is None:
            return Capsules(poses, scores.mean(0))
        logits = torch.stack([output.logits for output in outputs]).float()
        return Capsules(poses, scores.mean(0), logits=_mix_logits(logits, scores))

    def compute_primary_capsules(self, images: Tensor) -> Capsules:
        """Raise ValueError, since each member has its own."""
        raise ValueError("An ensemble has no primary capsules of its own. Use `members[index]`.")

    def reconstruct(self, capsules: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the mean of the members' reconstructions. See `CapsNet.reconstruct`."""
        pairs = zip(self.members, capsules.chunk(len(self.members), 2), strict=True)
        return torch.stack([member.reconstruct(poses, labels) for member, poses in pairs]).mean(0)


def _mix_logits(logits: Tensor, scores: Tensor) -> Tensor:
    """Return the logits [B, J] of the mean of `scores`, the sigmoid or softmax of `logits`.

    Both are [M, B, J]. Log space keeps the gradients where the scores round to 0 or 1.
    """
    sigmoid_mixture = F.logsigmoid(logits).logsumexp(0) - F.logsigmoid(-logits).logsumexp(0)
    is_sigmoid = ((logits.sigmoid() - scores).abs() <= 1e-5 * scores).all(2, keepdim=True).all(0)
    return sigmoid_mixture.where(is_sigmoid, logits.log_softmax(2).logsumexp(0))


def load_ensemble(checkpoint: Mapping[str, Any]) -> Ensemble:
    """Return the network of an ensemble's checkpoint, in eval mode."""
    first, *others = records = checkpoint[MEMBERS_KEY]
    template = load_network({**checkpoint, **first})
    backbone = template.backbone
    if backbone is not None and all(
        torch.equal(weight, other["state_dict"][key])
        for key, weight in first["state_dict"].items()
        if key.startswith(BACKBONE_KEY_PREFIX)
        for other in others
    ):
        with torch.no_grad():
            template.image_shape = backbone(torch.zeros(1, *template.image_shape)).shape[1:]
        template.conv.backbone = None
    else:
        backbone = None
    members = [deepcopy(template) for _ in records]
    for member, record in zip(members, records, strict=True):
        weights = get_network_weights(record)
        member.load_state_dict({key: weights[key] for key in member.state_dict()})
    return Ensemble(members, backbone).eval()
