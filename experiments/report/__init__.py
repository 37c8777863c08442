"""This package turns stored results into a verdict on each of the papers' claims."""
