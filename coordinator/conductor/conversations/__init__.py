"""Finds the rank of a conversation from its content, where our token ids are missing, cut short or wrong."""
