"""Exact attention over packed documents, whole or split across ranks."""
