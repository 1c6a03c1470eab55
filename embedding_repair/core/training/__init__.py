"""Training rows by gradient descent through the frozen model."""
