"""Stems, which map images [B, C, H, W] to feature maps."""
