"""Tiled attention in plain PyTorch, with linear memory, for any device."""
