"""Conversations: rendering them with any chat template, and finding what the model would have to write."""
