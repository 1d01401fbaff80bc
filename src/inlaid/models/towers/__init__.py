"""Media encoders. Internal."""
