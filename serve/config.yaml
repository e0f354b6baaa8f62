# From the repository's root, or the image's working folder: serve run serve/config.yaml
http_options:
  # Requests are not authenticated. Use 0.0.0.0 only where the network restricts who can connect.
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: gptclf
    import_path: serve.application:build
    # Optional keys: store (else $GPTCLF_STORE), base, device, and each replica's cpus and gpus.
    args: {}
