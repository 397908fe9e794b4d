"""From a request body to the text that an engine tokenizes, in the dialect of each engine release."""
