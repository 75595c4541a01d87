"""Probes that import torch, one module each."""
