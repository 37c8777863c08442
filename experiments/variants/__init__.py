"""This experiment times the features that real models add to attention, each beside the rivals that have it."""
