"""v3 in FP8: the quantiser, and the forward pass on e4m3."""
