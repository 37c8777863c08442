"""v3's forward pass in 16 bits."""
