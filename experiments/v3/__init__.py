"""These experiments reproduce the third paper's tables and figures."""
