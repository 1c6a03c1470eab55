"""Writing models and results to output paths."""
