"""The center crop that `model.center_crop` puts before the stem."""

from torch import Tensor, nn


class CenterCrop(nn.Module):
    """Crops images [B, C, H, W] of the given height and width to [B, C, `side`, `side`]."""

    def __init__(self, side: int, height: int, width: int) -> None:
        super().__init__()
        if side > min(height, width):
            raise ValueError(
                f"model.center_crop ({side}) exceeds the {height}×{width} images. "
                "Lower it, or raise data.image_size"
            )
        top, left = (height - side) // 2, (width - side) // 2
        self.rows, self.columns = slice(top, top + side), slice(left, left + side)

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, self.rows, self.columns]
