"""The settings: schema, presets, recipes and importers."""
