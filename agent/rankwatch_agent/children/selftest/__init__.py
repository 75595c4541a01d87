"""The processes of `rankwatch selftest`. The same code runs with rankwatch on and off."""
