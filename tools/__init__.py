"""Commands around the pipeline, each run as `python -m tools.NAME`."""
