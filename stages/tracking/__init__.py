"""MLflow tracking and the results table."""
