"""Triton pieces that v1 and v2 share."""
