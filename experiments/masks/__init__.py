"""This experiment times attention under masks and score functions that are written as Python functions."""
