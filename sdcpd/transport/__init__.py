"""HTTP/2 over mutual TLS, and the certificates that give each instance its identity."""
