"""What runs in each step, decided with no tensors. Internal."""
