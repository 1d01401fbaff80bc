"""One operation a file, the Triton kernel beside its PyTorch form. Internal."""
