"""The public functions, their checks, and the dispatch to a kernel."""
