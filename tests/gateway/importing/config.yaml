model_list:
  - model_name: llama
    litellm_params: &rented
      model: hosted_vllm/meta-llama/Llama-3.3-70B-Instruct
      api_base: http://127.0.0.1:9/v1
      api_key: os.environ/RENTED_KEY
      rpm: 6000
      order: 1
    model_info:
      id: first
      access_groups: [open-weights]
      input_cost_per_token: 0.00000059
      output_cost_per_token: 7.9e-07
  - model_name: llama
    litellm_params:
      <<: *rented
      rpm: 2000
      temperature: 0.2
      input_cost_per_token: 3e-7
      output_cost_per_token: 0.0000011
  - model_name: llama
    litellm_params:
      model: openai/llama
      litellm_credential_name: spare
      order: 2
      max_parallel_requests: 8
      input_cost_per_token: 0
      output_cost_per_token: 0
  - model_name: gpt-4o
    litellm_params:
      model: azure/gpt-4o-eu
      api_base: https://example.invalid/
      api_key: secret-of-azure
      api_version: "2024-10-21"
  - model_name: claude
    litellm_params:
      model: bedrock/anthropic.claude-instant-v1
      aws_secret_access_key: secret-of-aws
  - model_name: embeddings
    litellm_params:
      model: text-embedding-3-small
  - model_name: "*"
    litellm_params:
      model: "*"

credential_list:
  - credential_name: spare
    credential_values:
      api_base: http://127.0.0.1:7/v1/
      api_key: secret-of-spare

router_settings:
  routing_strategy: simple-shuffle
  model_group_alias: {"default": "llama", "smart": {"model": "gpt-4o", "hidden": true}}
  fallbacks: [{"llama": ["smart", "claude"]}, {"gpt-4o": ["llama"]}]

litellm_settings:
  success_callback: ["langfuse"]

general_settings:
  master_key: sk-secret-of-master
