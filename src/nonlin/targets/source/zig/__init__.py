"""One Zig file, generic over the float type and over vectors."""
