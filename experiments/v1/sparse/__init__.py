"""These experiments compare block-sparse attention (first paper, section 3.3) with approximate attention."""
