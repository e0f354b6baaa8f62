"""`gptclf predict` as a Ray job: it joins the cluster that it was submitted to.

ray job submit -- python jobs/predict.py spam s3://bucket/in.csv --output s3://bucket/out.csv
"""

import sys

from gptclf.cli.app import main

if __name__ == "__main__":
    main(["predict", "--address", "auto", *sys.argv[1:]])
