"""The C++ core, through ctypes."""
