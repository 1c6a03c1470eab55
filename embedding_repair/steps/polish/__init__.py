"""`polish`: training on the labels, or on a language model's own objective."""
