"""`inlaid verify`: is this model, on this machine, really looking at its media? Internal."""
