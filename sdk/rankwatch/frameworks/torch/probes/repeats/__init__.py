"""The two ways of getting a computation's result a second time: recomputation and replay."""
