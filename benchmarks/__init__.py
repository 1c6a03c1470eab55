"""Speed and quality, measured against baselines in one run."""
