"""The harness holds what all experiments share: the timer, the baselines, stored results and kernel fingerprints."""
