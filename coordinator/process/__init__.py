"""What each of our processes sets up for itself: logging, listening sockets and file limits."""
