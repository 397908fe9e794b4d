"""The endpoint picker: a gateway carries the traffic, and asks us over Envoy's ext_proc protocol where to send it."""
