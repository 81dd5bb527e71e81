import sys

from vllm_ddtree.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
