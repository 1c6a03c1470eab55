"""`pieces_prior`: subword distillation."""
