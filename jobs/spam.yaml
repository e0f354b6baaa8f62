# A job file for `gptclf run --config`. docs/training.md lists every key.
name: spam
# With no `data`, the job trains on the built-in sample. For your own rows:
# data: /shared/messages.csv
# text_column: message
# label_column: label
