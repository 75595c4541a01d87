"""The two ways of getting a computation's result a second time. Each object serves one checked step."""
