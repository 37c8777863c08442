"""The Long Range Arena (first paper, Tables 3 and 6): one small encoder, in which only the attention is swapped."""
