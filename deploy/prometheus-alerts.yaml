# Alerts for the /metrics of `tsllm serve`, scraped as the job "tsllm". The thresholds are a start; set your own.
groups:
  - name: tsllm
    rules:
      - alert: TsllmDown
        expr: up{job="tsllm"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics, so the gateway is down."
      - alert: TsllmTorchServeDown
        expr: tsllm_torchserve_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The TorchServe behind {{ $labels.instance }} does not answer. The log says why."
      - alert: TsllmNotReady
        expr: tsllm_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no ready worker. The log says why it does not load."
      - alert: TsllmServerErrors
        expr: |
          sum by (model_name) (rate(tsllm_http_responses_total{status=~"5.."}[5m]))
            / sum by (model_name) (rate(tsllm_http_responses_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the replies of {{ $labels.model_name }} are server errors."
      - alert: TsllmRefusingRequests
        expr: sum by (model_name) (rate(tsllm_http_responses_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} answers 429. Add servers, or raise --max-waiting."
      - alert: TsllmLongQueue
        expr: histogram_quantile(0.95, sum by (model_name, le) (rate(tsllm_request_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 of {{ $labels.model_name }} waits over 10 s to start. Add servers, or raise max_num_seqs."
      - alert: TsllmPreempting
        expr: sum by (model_name) (rate(tsllm_num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is too small. Raise kv_cache_memory_bytes, or lower max_num_seqs."
      - alert: TsllmHandlerTimeouts
        expr: sum by (model_name) (rate(tsllm_requests_cancelled_total{reason="timeout"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The handler of {{ $labels.model_name }} passes its deadline. The log names the line."
      - alert: TsllmReloadFailed
        expr: tsllm_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} still serves its old archive ({{ $labels.reason }}). The log has the cause."
