"""The parallel layout, its process groups and collectives, and how a sequence is sharded among ranks."""
