# From the repository's root, or the image's working folder: serve run serve/config.yaml
http_options:
  # Any other address needs $GPTCLF_API_KEY on the nodes, or `no_auth: true` among the args.
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: gptclf
    import_path: serve.application:build
    # Optional keys: store (else $GPTCLF_STORE), base, start_empty, device, replicas,
    # max_replicas, no_auth, precision, review_log, and each replica's cpus, gpus, max_queue and
    # replay_seconds.
    # A replica uses a GPU only if gpus is above 0. Replicas with a fraction share one.
    args: {}
