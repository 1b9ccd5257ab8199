"""`python -m mmreplay`."""

from mmreplay._cli import main

main()
