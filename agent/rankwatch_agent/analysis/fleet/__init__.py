"""Many runs at once: which nodes keep failing, and which runs can go."""
