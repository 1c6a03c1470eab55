"""Estimating rows from their tokens' spelling."""
