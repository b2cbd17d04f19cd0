"""Running a micro-batch on fake tensors, to learn what it allocates and computes."""
