"""Teams that share one fleet, over real sockets: a light team beside a flood, and shares of 3 and 1."""
