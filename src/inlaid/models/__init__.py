"""One module a model family, over a shared decoder. Internal."""
