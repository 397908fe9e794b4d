"""Compares lists of block hashes, packed as bytes."""


def shared_bytes(start: bytes, hashes: bytes, position: int) -> int:
    """How many bytes of whole hashes `start` has in common with `hashes` from `position` on."""
    if hashes.startswith(start, position):
        return len(start)
    if not hashes.startswith(start[:8], position):
        return 0
    # Bisect while the part in question is long, since comparing bytes is far quicker than making integers of them.
    same, end = 0, min(len(start), len(hashes) - position)
    while end - same > 256:
        middle = (same + end) >> 1
        if hashes.startswith(start[same:middle], position + same):
            same = middle
        else:
            end = middle
    difference = int.from_bytes(hashes[position + same : position + end]) ^ int.from_bytes(start[same:end])
    return (end - (difference.bit_length() + 7 >> 3)) & ~7
