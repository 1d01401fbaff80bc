"""Serving through Triton Inference Server. Internal."""
