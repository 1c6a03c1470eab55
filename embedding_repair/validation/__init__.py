"""Selecting the best validated state of a repair, for the API and the pipeline alike."""
