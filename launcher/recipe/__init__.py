"""Recipes, the YAML files that configure a run: their schema, and how they are merged with defaults and overrides."""
