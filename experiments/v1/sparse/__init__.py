"""Block-sparse attention (first paper, section 3.3), and the approximations that it is compared with."""
