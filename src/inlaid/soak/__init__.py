"""`inlaid soak`: does a real server hold up under long, unruly traffic? Internal."""
