"""What programs and notebooks call. The commands are a thin layer over it."""
