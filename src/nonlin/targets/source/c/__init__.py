"""One C99 header, valid as C++ too, with no heap and no libm."""
