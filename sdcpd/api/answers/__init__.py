"""Gets a loaded model's answer to a request, whichever API that came through."""
