"""Reading data files, and writing predictions."""
