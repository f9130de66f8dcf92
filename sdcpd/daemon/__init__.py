"""Configuration, and the processes that make up a running sdcpd."""
