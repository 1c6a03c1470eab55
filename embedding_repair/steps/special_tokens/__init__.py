"""`structure_prior`: recovering special tokens from the intact weights."""
