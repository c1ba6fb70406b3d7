from pathlib import Path

from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder

from capsnet import part


@part("dataset", "mine")
def load_mine(*, root: Path = "images") -> Dataset:
    return ImageFolder(root)
