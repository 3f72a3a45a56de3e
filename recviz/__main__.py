"""`python -m recviz`, which is also how `torchrun -m recviz run` starts it."""

from recviz._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
