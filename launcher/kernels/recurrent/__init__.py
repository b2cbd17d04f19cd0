"""The scans and short convolutions of hybrid models, over documents that are packed and split between ranks."""
