"""llama-server's own routes, for completing, infilling and tokenising."""
