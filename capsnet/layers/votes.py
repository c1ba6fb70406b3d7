"""The votes `û[j,i] = W[j,i] u[i]` of each input capsule i for each output capsule j.

Shapes: B images, I input capsules of size D, J output capsules of size O, T input types.

    u  inputs       [B, I, D]
    W  weight       [J, I, O, D]
    û  votes        [B, J, I, O]
    c  couplings    [B, J, I]

Routings need four sums over the votes, which a backend in `kernels/backends/` computes. The fused
backends never materialize the votes, which take 74 MB for a batch of the paper's model.
"""

from typing import NamedTuple

from torch import Tensor

from ..capsules import length
from ..kernels.backends.base import Backend, expand_weight, get_output_dim
from ..kernels.backends.offset import create_offset_backend


class VoteShape(NamedTuple):
    """The sizes of a capsule layer, from which a routing class creates its parameters."""

    inputs: int  # I
    input_dim: int  # D
    outputs: int  # J
    output_dim: int  # O
    types: int  # T, the number of inputs with separate weights: I, unless positions share them


class Votes:
    """The votes of one capsule layer for one batch, and the sums that routings take over them.

    Args:
        inputs: The input poses [B, I, D].
        weight: [J, I, O, D], or [J, T, O, D] if the inputs are T types at each of several
            positions. Its last two axes are n × n if each pose is an n × n matrix.
        activations: [B, I]. The default is the length of each input pose.
        trace: A list to which `weighted_sum` appends its couplings.
        offsets: [I, O], added to the votes for every output capsule.

    Raises:
        ValueError: The shapes are incompatible.
    """

    def __init__(
        self,
        inputs: Tensor,
        weight: Tensor,
        activations: Tensor | None = None,
        trace: list[Tensor] | None = None,
        *,
        offsets: Tensor | None = None,
    ) -> None:
        if not _are_compatible(inputs, weight):
            raise ValueError(
                f"weights [J, I, O, D] of {list(weight.shape)} do not fit "
                f"inputs [B, I, D] of {list(inputs.shape)}"
            )
        if activations is not None and activations.shape != inputs.shape[:2]:
            raise ValueError(
                f"activations must be [B, I], here {list(inputs.shape[:2])}, "
                f"not {list(activations.shape)}"
            )
        self._backend = create_offset_backend(inputs, weight, offsets)
        self._activations, self._trace = activations, trace

    @property
    def inputs(self) -> Tensor:
        """The input poses [B, I, D]."""
        return self._backend.inputs

    @property
    def weight(self) -> Tensor:
        """The weight [J, I, O, D]. Shared weights and those of matrix poses are materialized."""
        return expand_weight(self._backend.weight, self.inputs)

    @property
    def output_dim(self) -> int:
        """O, the size of an output pose."""
        return get_output_dim(self._backend.weight, self.inputs)

    @property
    def activations(self) -> Tensor:
        """The activations [B, I] of the input capsules."""
        activations = length(self.inputs) if self._activations is None else self._activations
        return activations.to(self._backend.weight.dtype)

    def zeros(self) -> Tensor:
        """Return initial routing logits of zero: [B, J, 1], which broadcasts over the inputs."""
        weight = self._backend.weight
        return weight.new_zeros(self.inputs.shape[0], weight.shape[0], 1)

    def detach(self) -> "Votes":
        """Return the same votes without gradients."""
        return self._replace_backend(self._backend.detach())

    def exact(self) -> "Votes":
        """Return the votes in the weight's dtype, as iterations amplify bf16 rounding errors."""
        return self._replace_backend(self._backend.disable_autocast())

    def dense(self) -> Tensor:
        """Return the materialized votes [B, J, I, O]."""
        return self._backend.build_votes()

    def weighted_sum(self, couplings: Tensor, vote_weights: Tensor | None = None) -> Tensor:
        """Return `Σᵢ c[j,i] û[j,i]` [B, J, O] for `couplings` c [B, J, I].

        `vote_weights` [B, J, I] replace c in the sum if given. The trace always gets `couplings`.
        """
        if self._trace is not None:
            self._trace.append(couplings.expand(-1, -1, self.inputs.shape[1]))
        coefficients = couplings if vote_weights is None else vote_weights
        return self._backend.compute_sum("c", coefficients, None)

    def weighted_squares(self, vote_weights: Tensor, center: Tensor) -> Tensor:
        """Return the elementwise `Σᵢ r[j,i] (û[j,i] − center[j])²` [B, J, O].

        `vote_weights` r are [B, J, I], and `center` is [B, J, O].
        """
        return self._backend.compute_sum("c", vote_weights, center)

    def agreement(self, outputs: Tensor) -> Tensor:
        """Return `outputs[j] · û[j,i]` [B, J, I] for `outputs` [B, J, O]."""
        return self._backend.compute_sum("x", outputs, None)

    def distance(self, center: Tensor, scale: Tensor) -> Tensor:
        """Return `Σₒ scale[j] (û[j,i] − center[j])²` [B, J, I]. Both arguments are [B, J, O]."""
        return self._backend.compute_sum("x", scale, center)

    def _replace_backend(self, backend: Backend) -> "Votes":
        votes = object.__new__(Votes)
        votes._backend = backend
        votes._activations = self._activations
        votes._trace = self._trace
        return votes


def _are_compatible(inputs: Tensor, weight: Tensor) -> bool:
    if inputs.ndim != 3 or weight.ndim != 4:
        return False
    _, input_count, dim = inputs.shape
    _, type_count, height, width = weight.shape
    has_all_types = input_count == type_count or (type_count > 0 and input_count % type_count == 0)
    return has_all_types and (dim == width or (height == width and dim == height * width))
