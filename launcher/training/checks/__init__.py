"""Checking before a run that the devices and kernels work, and during it that each rank does its share of the work."""
