"""MindIE-Motor's kv-conductor API, served from the same tree."""
