"""What every layer above the kernel uses: checks of arguments, fields, codecs and steps."""
