"""The live status page on the admin port: static files with no build step, and the document that they poll."""
