"""The admin port's routes, one file a resource."""
