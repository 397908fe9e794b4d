"""The router: front ends, the conductor, and the supervisor that runs them."""
