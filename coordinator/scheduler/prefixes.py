"""Compares lists of block hashes, packed as bytes."""

_NEAR_BYTES = 64


def shared_bytes(start: bytes, hashes: bytes, position: int) -> int:
    """How many bytes of whole hashes `start` has in common with `hashes` from `position` on."""
    if hashes.startswith(start, position):
        return len(start)
    if not hashes.startswith(start[:8], position):
        return 0
    # Bisect while the part in question is long, since comparing bytes is far quicker than making integers of them.
    same, end = 0, min(len(start), len(hashes) - position)
    # Most prompts part near the end, as turns of one chat do, or near the start, as those of two chats do.
    middle, second_guess = end - _NEAR_BYTES, _NEAR_BYTES
    while end - same > 4 * _NEAR_BYTES:
        if hashes.startswith(start[same:middle], position + same):
            same = middle
        else:
            end = middle
        middle, second_guess = second_guess or (same + end) >> 1, 0
    difference = int.from_bytes(hashes[position + same : position + end]) ^ int.from_bytes(start[same:end])
    return (end - (difference.bit_length() + 7 >> 3)) & ~7
