"""The degrees of parallelism, their process groups, and how a sequence is split among ranks."""
