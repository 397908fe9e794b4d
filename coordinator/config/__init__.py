"""Settings: their schema, and how files and flags become one validated Config."""
