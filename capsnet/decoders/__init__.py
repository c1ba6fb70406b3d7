"""Decoders, which reconstruct images [B, C, H, W] from masked class capsules [B, J * O]."""
