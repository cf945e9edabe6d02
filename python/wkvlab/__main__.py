import sys

from wkvlab.cli import program

sys.exit(program())
