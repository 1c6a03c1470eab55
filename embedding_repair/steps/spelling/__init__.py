"""`spell_prior`: partial recovery, and regression on character n-grams."""
