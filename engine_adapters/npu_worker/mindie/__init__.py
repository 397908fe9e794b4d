"""The back end that hands requests to MindIE's own scheduler. docs/mindie.md is the manual."""
