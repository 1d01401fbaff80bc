"""The OpenAI-compatible server and batch runner. Internal."""
