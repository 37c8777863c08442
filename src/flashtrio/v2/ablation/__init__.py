"""Small forward kernels in which each idea of the second paper can be switched off. The API never runs them."""
