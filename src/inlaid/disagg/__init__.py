"""Hand-offs between workers: signed messages, and leases on what they point to. Internal."""
