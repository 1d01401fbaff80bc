"""Runs steps on the device. Internal."""
