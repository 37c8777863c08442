"""What real models add to attention, each feature beside the rivals that have it."""
