"""From what a caller sends to a validated prompt, off the engine's thread. Internal."""
