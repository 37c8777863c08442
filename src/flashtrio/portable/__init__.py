"""Tiled attention in ordinary PyTorch operations, with linear memory, for any device."""
