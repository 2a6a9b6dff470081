"""Higher derivatives on a GPU, in PyTorch operations on one block of queries at a time."""
