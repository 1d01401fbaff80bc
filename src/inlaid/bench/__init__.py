"""The workloads of `inlaid bench`. Internal."""
