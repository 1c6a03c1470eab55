"""`context_prior`: masked language modeling on unlabeled texts."""
