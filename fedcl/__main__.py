"""`python -m fedcl` is the `fedcl` command."""

from fedcl.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
