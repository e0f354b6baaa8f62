# A job for two GPUs: gptclf submit --config jobs/gpu.yaml --address http://ray:8265
name: tickets
data: s3://bucket/tickets.parquet
store: s3://bucket/store
workers: 2
gpu_wait: 900 # then it trains on CPUs. With `device: cuda` it would fail instead
minimums: { accuracy: 0.9 }
