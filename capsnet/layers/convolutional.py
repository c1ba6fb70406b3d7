"""The convolutional capsule layer: a fully connected capsule layer applied to each window.

Shapes: B images, N = rows × columns × in_types input capsules of size D, P windows per image,
I = kernel_size² × in_types capsules per window, J = out_types outputs of size O per window.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..capsules import Capsules
from .dense import CapsuleLayer, CapsulesT, Routing


class ConvCapsuleLayer(CapsuleLayer):
    """Maps poses [B, rows, columns, in_types, D] to [B, rows', columns', out_types, O].

    It also maps `Capsules` with a grid to `Capsules` with a grid. Padding capsules have a pose and
    an activation of zero. With `residual`, each input pose is added to the output pose of the same
    position and type; the activations stay the routing's. `settings` are those of `CapsuleLayer`.
    """

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        *,
        residual: bool = False,
        **settings: Any,
    ) -> None:
        if not all(isinstance(value, int) for value in (kernel_size, stride, padding)):
            raise TypeError(
                "kernel_size, stride and padding must each be an integer, "
                f"not {kernel_size!r}, {stride!r} and {padding!r}"
            )
        keeps_grid = stride == 1 and kernel_size == 2 * padding + 1
        if residual and not (keeps_grid and (in_types, in_dim) == (out_types, out_dim)):
            raise ValueError(
                f"residual needs the input's {in_types} types of size {in_dim}, a stride of 1 and "
                f"a kernel of 2 × padding + 1, not {out_types} types of size {out_dim} with "
                f"stride={stride}, kernel={kernel_size} and padding={padding}"
            )
        super().__init__(kernel_size**2 * in_types, in_dim, out_types, out_dim, **settings)
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.residual = residual

    def compute_output_grid(self, grid: tuple[int, int]) -> tuple[int, int]:
        """Return the output's rows and columns. Raise ValueError if `grid` is too small."""
        min_side = self.kernel_size - 2 * self.padding
        if min(grid) < min_side:
            raise ValueError(
                f"kernel_size={self.kernel_size} with padding={self.padding} needs a capsule grid "
                f"of at least {min_side}×{min_side}, not {grid[0]}×{grid[1]}"
            )
        return (grid[0] - min_side) // self.stride + 1, (grid[1] - min_side) // self.stride + 1

    def forward(
        self, inputs: CapsulesT, trace: list[Tensor] | None = None, routing: Routing | None = None
    ) -> CapsulesT:
        """Route `inputs`. `trace` collects the couplings [B, J, N] of each weighted sum."""
        if isinstance(inputs, Tensor):
            type_count = self.shape.inputs // self.kernel_size**2
            dim = self.shape.input_dim
            if inputs.shape[3:] != (type_count, dim):
                raise ValueError(
                    f"inputs must be [B, rows, columns, {type_count}, {dim}], "
                    f"not {list(inputs.shape)}"
                )
            grid: tuple[int, int] = inputs.shape[1], inputs.shape[2]
            outputs = self._route_windows(Capsules(inputs.flatten(1, 3), grid=grid), trace, routing)
            return outputs.pose.unflatten(1, (*self.compute_output_grid(grid), -1))
        return self._route_windows(inputs, trace, routing)

    def _route_windows(
        self, inputs: Capsules, trace: list[Tensor] | None, routing: Routing | None
    ) -> Capsules:
        grid = inputs.grid
        if grid is None:
            raise ValueError("inputs.grid is None; ConvCapsuleLayer needs grid=(rows, columns)")
        type_count = self.shape.inputs // self.kernel_size**2
        if inputs.pose.shape[1] != grid[0] * grid[1] * type_count:
            raise ValueError(
                f"inputs must have {grid[0] * grid[1] * type_count} capsules for grid={grid} and "
                f"in_types={type_count}, not {inputs.pose.shape[1]}"
            )
        rows, columns = self.compute_output_grid(grid)
        window_count = rows * columns
        window_poses = self._extract_windows(inputs.pose, grid)
        window_activations = None
        if inputs.activation is not None:
            window_activations = self._extract_windows(inputs.activation[..., None], grid)[..., 0]
        outputs = super().forward(Capsules(window_poses, window_activations), trace, routing)
        if trace:
            trace[:] = [self._fold_couplings(couplings, grid, window_count) for couplings in trace]

        def merge_windows(values: Any) -> Any:
            """Reshape [B * P, J, ...] to [B, P * J, ...], and pass None through."""
            return None if values is None else values.unflatten(0, (-1, window_count)).flatten(1, 2)

        pose = merge_windows(outputs.pose)
        return Capsules(
            pose + inputs.pose if self.residual else pose,
            merge_windows(outputs.activation),
            (rows, columns),
            merge_windows(outputs.logits),
        )

    def _extract_windows(self, values: Tensor, grid: tuple[int, int]) -> Tensor:
        """Map `values` [B, N, D] to [B * P, I, D]."""
        maps = values.mT.unflatten(2, (*grid, -1))  # [B, D, rows, columns, in_types]
        maps = F.pad(maps, (0, 0, *[self.padding] * 4))
        for axis in 2, 3:
            maps = maps.unfold(axis, self.kernel_size, self.stride)
        return maps.permute(0, 2, 3, 1, 5, 6, 4).flatten(4).flatten(0, 2).mT

    def _fold_couplings(
        self, couplings: Tensor, grid: tuple[int, int], window_count: int
    ) -> Tensor:
        """Map `couplings` [B * P, J, I] to [B, J, N], as each input's mean over its windows.

        An input that no window covers gets uniform couplings.
        """
        output_count = self.shape.outputs
        windows = couplings.unflatten(0, (-1, window_count)).unflatten(3, (self.kernel_size**2, -1))
        windows = windows.permute(0, 2, 4, 3, 1).flatten(1, 3)
        geometry = self.kernel_size, 1, self.padding, self.stride  # 1 is the dilation
        total = F.fold(windows, grid, *geometry)
        count = F.fold(windows * 0 + 1, grid, *geometry)
        mean = (total / count).where(count > 0, 1 / output_count)
        return mean.unflatten(1, (output_count, -1)).movedim(2, 4).flatten(2)
