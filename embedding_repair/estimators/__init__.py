"""Ways to estimate rows that several steps use."""
