"""The layer monitors that import torch. They are loaded only once the settings name a monitor."""
