"""Errors, logging, atomic file writes and process settings."""
