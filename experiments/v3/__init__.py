"""The third paper's tables and figures."""
