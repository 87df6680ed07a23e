# kvfold on a Ray cluster: `serve deploy examples/ray_serve.yaml`. Install kvfold's `ray` extra on every node first.
# To require an API key, set KVFOLD_API_KEY in the environment that Ray starts in, on every node.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # 0.0.0.0 lets other machines in
  port: 8000

applications:
  - name: kvfold
    route_prefix: /
    import_path: kvfold.server.replicas:application
    args:  # the options of kvfold.LLM, and the server's: see docs/deployment.md
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      kv: int8
      kv_memory: 2GB  # for each replica
      # kv_dir: /mnt/shared/kvfold  # lets any replica pick up another's prefixes
      max_requests: 256
      # allowed_hosts: [llm.example.com]  # the names that a proxy in front passes on
      # think: false  # this and thinking_budget are for requests that don't say
    deployments:
      - name: Replica
        num_replicas: 2
        ray_actor_options:
          num_cpus: 4  # for a GPU, add `num_gpus: 1` here and `device: cuda` to args
