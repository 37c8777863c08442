"""The Long Range Arena (first paper, Tables 3 and 6) runs on one small encoder, whose attention is swapped."""
