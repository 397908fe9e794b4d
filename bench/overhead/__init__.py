"""The CPU that a router costs, and what one front end can hold."""
