"""Every model type in the installed transformers, built tiny, is right or clearly refused. Run it with `make sweep`."""
