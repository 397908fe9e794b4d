"""Values that every layer shares: the fleet, placements, block hashes, records and errors. No I/O."""
