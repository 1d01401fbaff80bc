"""The building blocks of models. Internal."""
