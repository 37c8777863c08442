"""Argument checks -> a description of the problem -> the choice of kernel -> a torch.library op."""
