"""These ablations measure each of the second paper's ideas alone."""
