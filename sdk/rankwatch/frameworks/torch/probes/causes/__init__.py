"""Follows each micro-batch, so that a finding can name its samples and where its NaN arose."""
