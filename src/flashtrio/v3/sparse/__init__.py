"""The kernels that turn a call's masks into lists of tiles."""
