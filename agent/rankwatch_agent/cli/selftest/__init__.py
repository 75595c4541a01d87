"""`rankwatch selftest`: its worker processes, and the checks that it makes with them."""
