"""Tiny timm models with random weights, saved in the Hugging Face hub's directory layout."""

import json

import timm
import torch
from safetensors.torch import save_file

MODELS = {
    "resnet": ("resnet10t", {"channels": [8, 8, 16, 16], "stem_width": 8}),
    "vit": ("vit_tiny_patch16_224", {"patch_size": 4, "embed_dim": 24, "depth": 2, "img_size": 32}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4, "img_size": 32},
    ),
}


def save_backbone(root, kind="resnet", seed=0):
    """Save the model `MODELS[kind]` in the directory `root / kind`, and return that path."""
    name, args = MODELS[kind]
    directory = root / kind
    torch.manual_seed(seed)
    model = timm.create_model(name, **args)
    for _ in range(20):  # gives the BatchNorm layers non-default running statistics
        model(torch.randn(4, 3, 32, 32))
    directory.mkdir(exist_ok=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"input_size": [3, 32, 32], "mean": [0.4] * 3, "std": [0.2] * 3}
    config = timm.models.get_pretrained_cfg(name).to_dict(remove_source=True) | config
    content = {"architecture": name, "model_args": args, "pretrained_cfg": config}
    (directory / "config.json").write_text(json.dumps(content))
    return directory
