"""A second device type, "sim", that stands in for an H100 on machines with none.

Its tensors are real ones in host memory, so runs on it give real numbers. As on CUDA, mixing them with the CPU's is an
error, and whatever would make the host wait is noted. It has no concurrency, and so cannot show a race between streams.
Importing `backend` registers it for good, so that happens only in ranks of their own.
"""
