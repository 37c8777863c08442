"""These experiments reproduce the first paper's tables and figures."""
