"""The code that the C, Zig and WGSL printers share. Each primitive is printed from its recipe as a helper function."""
