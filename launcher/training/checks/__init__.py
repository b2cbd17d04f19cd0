"""Checks of the devices and kernels before a run, and checks that each rank does its share of the training."""
