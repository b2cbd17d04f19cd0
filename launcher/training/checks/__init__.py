"""Checks of the devices and kernels before a run, and the audit that compares each rank's work with the plan."""
