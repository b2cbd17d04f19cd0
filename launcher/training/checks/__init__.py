"""Checks of the devices and kernels before a run, and the audit during it."""
