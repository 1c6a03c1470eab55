"""The types, model access and utilities that every step shares."""
