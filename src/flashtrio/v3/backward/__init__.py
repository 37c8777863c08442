"""v3's backward pass."""
