"""In place of the package `flash_attn.layers`."""
