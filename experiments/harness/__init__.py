"""What every experiment uses: timing, the baselines, stored results and the fingerprints of the kernels."""
