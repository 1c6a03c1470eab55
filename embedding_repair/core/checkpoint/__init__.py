"""Model sources, their embedding tables, and damage and patches as data."""
