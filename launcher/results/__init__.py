"""A trained model: finding it, opening it, generating from it, and exporting it."""
