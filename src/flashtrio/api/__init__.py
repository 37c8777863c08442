"""Argument checks -> a description of the problem -> the choice of kernel -> its passes, directly or as ops."""
