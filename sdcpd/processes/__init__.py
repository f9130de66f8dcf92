"""What a process and its children share: how they start, talk, are watched and restart."""
