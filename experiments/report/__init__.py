"""From stored results to a verdict on each of the papers' claims."""
