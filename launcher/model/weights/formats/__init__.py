"""Quantized weight formats: how a frozen weight is read, stored on the device, and used in a matmul."""
