"""The `serve` process: it owns the state folder, the front end and every child process."""
