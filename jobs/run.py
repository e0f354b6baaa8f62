"""`gptclf run` as a Ray job: it joins the cluster that it was submitted to.

ray job submit -- python jobs/run.py --config jobs/spam.yaml --store /shared/store
"""

import sys

from gptclf.cli.app import main

if __name__ == "__main__":
    main(["run", "--address", "auto", *sys.argv[1:]])
