"""Where instances come from besides the config file and the admin API."""
