"""Scoring replies by task metrics, and comparing the scores of models. Nothing here imports torch."""
