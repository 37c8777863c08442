"""The second paper's ideas, each measured alone."""
