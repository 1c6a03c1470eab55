"""A task and the components that it is composed of. Nothing here imports torch."""
