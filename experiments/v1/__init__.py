"""The first paper's tables and figures."""
