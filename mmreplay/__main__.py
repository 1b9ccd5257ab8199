"""`python -m mmreplay`."""

from mmreplay.cli import main

main()
